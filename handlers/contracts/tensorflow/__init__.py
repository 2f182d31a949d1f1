"""Stands in for the TensorFlow Serving container, running its SavedModels inside the worker."""
