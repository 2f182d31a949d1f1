"""The API of Text Generation Inference (TGI), served by rehost's generation engine."""
