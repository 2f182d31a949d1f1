"""Checks that each fast path gives the same answers as the unmodified (stock) model."""
