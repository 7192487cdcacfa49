"""Architectures, and loading them from checkpoints."""
