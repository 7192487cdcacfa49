"""Reads the tokenizer's keys from a GGUF file's metadata, and checks their types."""

from collections.abc import Mapping
from typing import Any, TypeVar

from tercel.core.errors import LoadError

Metadata = Mapping[str, Any]
T = TypeVar("T")

_TYPE_NAMES: dict[type, str] = {bool: "a boolean", int: "an integer", float: "a number", str: "a string"}


def damaged(key: str, fault: str) -> LoadError:
    return LoadError(f"{key} {fault}; download or convert the GGUF file again")


def read_value(metadata: Metadata, key: str, kind: type[T], default: T | None = None) -> T:
    """Return the key's value. A key without a default must be there."""
    if key not in metadata and default is None:
        raise damaged(key, "is missing")
    value: T = metadata.get(key, default)
    if type(value) is not kind:
        raise damaged(key, f"must be {_TYPE_NAMES[kind]}")
    return value


def read_list(metadata: Metadata, key: str, kind: type[T], token_count: int | None = None) -> list[T]:
    """Return the key's array. With `token_count`, it must have one entry for each token."""
    if key not in metadata:
        raise damaged(key, "is missing")
    values = metadata[key]
    allowed: set[type] = {int, float} if kind is float else {kind}
    if not isinstance(values, list) or not set(map(type, values)) <= allowed:
        raise damaged(key, f"must be an array in which each entry is {_TYPE_NAMES[kind]}")
    if token_count is not None and len(values) != token_count:
        raise damaged(key, f"has {len(values)} entries for {token_count} tokens")
    return values
