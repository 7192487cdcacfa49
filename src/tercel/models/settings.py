"""Checked values from a config.json."""

import math
from typing import Any, TypeAlias

from tercel.backends.base import MAX_HEAD_DIM
from tercel.core.errors import LoadError

Settings: TypeAlias = dict[str, Any]  # parsed JSON


def size(config: Settings, key: str, default: int | None = None) -> int:
    """Read a positive integer. The default stands in for a missing key, null or 0."""
    value = config[key] if default is None else config.get(key) or default
    if not isinstance(value, int) or value < 1:
        raise LoadError(f"{key} must be a positive integer, not {value!r}")
    return value


def count(config: Settings, key: str, default: int = 0) -> int:
    """Read an integer that may be 0. Null means 0, and only a missing key has the default."""
    value = config.get(key, default) or 0
    if not isinstance(value, int) or value < 0:
        raise LoadError(f"{key} must be 0 or a positive integer, not {value!r}")
    return value


def number(config: Settings, key: str, default: float) -> float:
    """Read a positive, finite number."""
    value = config.get(key, default)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise LoadError(f"{key} must be a positive number, not {value!r}")
    return float(value)


def only(config: Settings, key: str, *supported: object) -> None:
    """Refuse any value but the supported ones. A missing key is accepted."""
    if config.get(key, supported[0]) not in supported:
        raise LoadError(f"{key} {config[key]!r} is not supported")


def check_heads(heads: int, kv_heads: int, head_dim: int) -> None:
    """Refuse attention heads that the kernels cannot run."""
    if heads % kv_heads or head_dim % 2:
        raise LoadError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
    if head_dim > MAX_HEAD_DIM:
        raise LoadError(f"attention heads of {head_dim} dimensions are not supported; the limit is {MAX_HEAD_DIM}")
