"""Safetensors checkpoints that are already quantised. `methods.py` is the way in, and each format has a file."""
