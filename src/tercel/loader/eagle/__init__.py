"""Recognises and loads the checkpoints of EAGLE and EAGLE-3 draft heads."""

from tercel.loader.eagle.layouts import head_algorithm
from tercel.loader.eagle.loading import load_head

__all__ = ["head_algorithm", "load_head"]
