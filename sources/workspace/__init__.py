"""What a worker sees of the file system."""
