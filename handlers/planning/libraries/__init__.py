"""Chooses a model's Python and packages."""
