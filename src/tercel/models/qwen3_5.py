"""Qwen3.5. No architecture is served yet."""

from tercel.models.family import Family
from tercel.models.qwen3 import parse

FAMILY = Family({}, parse)
