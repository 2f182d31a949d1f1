"""Brings a model's files from a folder, an archive, S3 or the Hugging Face Hub."""
