"""Owns what should be running: a store of revisions, and a reconciler that makes Serve match it."""
