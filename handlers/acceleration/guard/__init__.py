"""Keeps each fast path to the stock model's answers."""
