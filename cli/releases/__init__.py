"""The commands that change what a server runs, and show its revisions."""
