"""Text Generation Inference (TGI), as a dialect of the generation engine."""
