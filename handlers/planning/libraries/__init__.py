"""Chooses a model's Python and packages, and gets them on a node."""
