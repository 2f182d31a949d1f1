"""Figures and their history, metrics, logs and traces."""
