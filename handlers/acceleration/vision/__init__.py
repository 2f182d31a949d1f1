"""Fast paths for image models on a CPU."""
