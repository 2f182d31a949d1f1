"""The `rehost` command."""
