"""Decodes request bodies and encodes replies. A bad body raises a 4xx that names the cause."""
