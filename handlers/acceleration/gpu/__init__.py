"""Batches a whole model's calls on a GPU."""
