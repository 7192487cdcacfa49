"""The `tercel` command."""
