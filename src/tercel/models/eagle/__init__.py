"""EAGLE and EAGLE-3 draft heads."""

from tercel.models.eagle.layouts import head_algorithm
from tercel.models.eagle.loading import load_head

__all__ = ["head_algorithm", "load_head"]
