"""Turns a plan into model passes and tokens: eagerly from Python, or in captured CUDA graphs."""
