"""Builds the Python environments in which models run."""
