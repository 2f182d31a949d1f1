"""Bodies to values and back. A body that cannot be read raises a 4xx that names the cause."""
