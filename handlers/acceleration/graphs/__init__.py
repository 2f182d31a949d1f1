"""ONNX Runtime graphs, which the fast paths for encoders and images share."""
