"""Compares rehost with the servers that it replaces. docs/performance.md gives the method."""
