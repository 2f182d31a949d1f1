"""A request in flight, and the memory that it may hold."""
