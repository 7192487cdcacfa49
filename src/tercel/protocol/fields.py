"""Typed reading of a user's arguments, with errors that name the field."""

import reprlib
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from tercel.core.errors import RequestError

Object = dict[str, Any]

_NAMES: dict[Any, tuple[str, str]] = {
    bool: ("true or false", "booleans"),
    int: ("an integer", "integers"),
    float: ("a number", "numbers"),
    str: ("a Unicode string", "strings"),
    dict: ("an object", "objects"),
    NoneType: ("null", "nulls"),
}


class Fields:
    """A JSON object. A null counts as a missing field."""

    def __init__(self, values: Any, path: str = "") -> None:
        self.values: dict[str, Any] = checked(path or "the body", values, dict)
        self._prefix = f"{path}." if path else ""

    def path(self, name: str) -> str:
        return self._prefix + name

    def get(self, name: str, kind: Any, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value is None else checked(self.path(name), value, kind)

    def require(self, name: str, kind: Any) -> Any:
        if self.values.get(name) is None:
            raise RequestError(f"{self.path(name)} is required")
        return self.get(name, kind)

    def choose(self, name: str, choices: tuple[str, ...], default: str | None = None) -> str:
        value: str = self.require(name, str) if default is None else self.get(name, str, default)
        if value not in choices:
            raise RequestError(f"{self.path(name)} must be one of {', '.join(choices)}, not {reprlib.repr(value)}")
        return value

    def count(self, name: str, least: int, most: int, default: int | None = None) -> Any:
        value = self.get(name, int, default)
        if value is not None and not least <= value <= most:
            raise RequestError(f"{self.path(name)} must be from {least} to {most}, not {value}")
        return value

    def child(self, name: str) -> "Fields":
        return Fields(self.get(name, dict, {}), self.path(name))

    def children(self, name: str) -> list["Fields"]:
        return [Fields(item, f"{self.path(name)}[{i}]") for i, item in enumerate(self.get(name, list[Object], []))]

    def refuse(self, unsupported: Mapping[str, Any]) -> None:
        """Refuse these fields, unless they are empty or have the given value, which means "off"."""
        for name, off in unsupported.items():
            if self.values.get(name) not in (None, off, "", [], {}):
                raise RequestError(f"{self.path(name)} is not supported")


def checked(name: str, value: Any, kind: Any) -> Any:
    """Return the value if it fits `kind`, an annotation made of JSON's types, `list[...]` and `|`."""
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    if not matches(value, kind):
        raise RequestError(f"{name} must be {_describe(kind)}, not {reprlib.repr(value)}")
    return value


def matches(value: Any, kind: Any) -> bool:
    if kind is int or kind is float:
        is_integer = isinstance(value, int) and not isinstance(value, bool) and -(2**63) <= value < 2**64
        return is_integer or (kind is float and isinstance(value, float))
    if kind is str:  # a lone surrogate fits in a Python string, but in no tokenizer or message
        return isinstance(value, str) and (value.isascii() or value.encode(errors="ignore").decode() == value)
    if isinstance(kind, UnionType):
        return any(matches(value, option) for option in get_args(kind))
    if get_origin(kind) is list:
        (item_kind,) = get_args(kind)
        if item_kind is int and isinstance(value, list) and set(map(type, value)) == {int}:
            value = [min(value), max(value)]  # a prompt may have a million ids
        return isinstance(value, list) and all(matches(item, item_kind) for item in value)
    return isinstance(value, get_origin(kind) or kind)


def _describe(kind: Any, plural: bool = False) -> str:
    if isinstance(kind, UnionType):
        return " or ".join(_describe(option, plural) for option in get_args(kind))
    if get_origin(kind) is list:
        return ("lists of " if plural else "a list of ") + _describe(get_args(kind)[0], plural=True)
    return _NAMES[get_origin(kind) or kind][plural]
