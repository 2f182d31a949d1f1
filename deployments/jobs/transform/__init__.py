"""Batch transform on Ray: files are cut into pieces, scored anywhere, and put together."""
