"""Finds out which contract an archive was written for."""
