"""Serves a folder with an MLmodel file, using the scoring code of the model's MLflow release."""
