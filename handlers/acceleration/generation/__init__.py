"""Fast paths for text generation."""
