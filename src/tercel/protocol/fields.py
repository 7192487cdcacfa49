"""Reads JSON objects into msgspec structs, with errors that name the field, what it must be and what it was.

msgspec checks one field at a time, because a whole-struct conversion can express neither a null that stands for the
default nor a union of lists, such as a prompt's `list[int] | list[list[int]]`.
"""

import operator
import reprlib
from collections.abc import Mapping
from functools import cache, reduce
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, TypeGuard, Union, get_args, get_origin

import msgspec
from msgspec.structs import FieldInfo

from tercel.core.errors import RequestError
from tercel.core.reading import stop_if_abandoned

Object = dict[str, Any]

_NAMES: dict[object, tuple[str, str]] = {  # singular and plural
    bool: ("true or false", "booleans"),
    int: ("an integer", "integers"),
    float: ("a number", "numbers"),
    str: ("a Unicode string", "strings"),
    dict: ("an object", "objects"),
    NoneType: ("null", "nulls"),
}


class WireStruct(msgspec.Struct):
    """The fields of a JSON object that Tercel reads. Other fields are ignored.

    A null counts as a missing field, unless the field's default is `msgspec.UNSET`. A field of type `object` is
    not checked.
    """

    # Fields that would change the answer if they were ignored, each with its "off" value (or a tuple of them).
    unsupported: ClassVar[Mapping[str, object]] = {}

    @classmethod
    def read(cls, given: object, path: str = "") -> Self:
        """Check `given` and build the struct. `path` is the object's name in errors, if it is not the whole body."""
        stop_if_abandoned()
        values = read_object(path or "the body", given)
        refuse(values, cls.unsupported, path)
        arguments = {}
        for field, kind in _fields(cls):
            value = values.get(field.encode_name)
            if value is not None:
                arguments[field.name] = read_value(field_path(path, field.encode_name), value, kind)
            elif field.required:
                raise RequestError(f"{field_path(path, field.encode_name)} is required")
            elif field.default is msgspec.UNSET and field.encode_name in values:
                arguments[field.name] = None
        return cls(**arguments)

    @classmethod
    def known_keys(cls) -> set[str]:
        return {*cls.__struct_encode_fields__, *cls.unsupported}


def field_path(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def refuse(values: Object, unsupported: Mapping[str, object], path: str = "") -> None:
    """Raise `RequestError` for an unsupported field that is neither empty nor at its value for "off"."""
    for name, off in unsupported.items():
        value = values.get(name)
        is_empty = value is None or (isinstance(value, str | list | dict) and not value)
        if not is_empty and value not in (off if isinstance(off, tuple) else (off,)):
            raise RequestError(f"{field_path(path, name)} is not supported")


def read_object(name: str, value: object) -> Object:
    if not isinstance(value, dict):
        raise _mismatch(name, value, _describe(Object))
    return value


def read_value(name: str, value: object, kind: object) -> object:
    """Check a value against an annotation, and return it with its objects read into the structs that `kind` names."""
    origin = get_origin(kind)
    arguments = get_args(kind)
    if _is_struct(kind):
        return kind.read(value, name)
    if origin is list and _is_struct(arguments[0]):
        if not _is_list_of_objects(value):
            raise _mismatch(name, value, _describe(list[Object]))
        return [arguments[0].read(item, f"{name}[{index}]") for index, item in enumerate(value)]
    if origin is Annotated:
        value = read_value(name, value, arguments[0])
        wanted = f"from {arguments[1].ge} to {arguments[1].le}"
    elif origin is Literal:
        value = read_value(name, value, str)
        wanted = f"one of {', '.join(arguments)}"
    else:
        if kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        wanted = None
    if not fits(value, kind):
        raise _mismatch(name, value, wanted or _describe(kind))
    return value


def fits(value: object, kind: object) -> bool:
    """Whether a value has this type as it stands. Objects inside it are not looked into."""
    if isinstance(kind, UnionType):
        return any(fits(value, option) for option in get_args(kind))
    if kind is object:
        return True
    if kind is str and isinstance(value, str) and value.isascii():  # spares the copy that encoding makes
        return True
    if get_origin(kind) is dict:
        return isinstance(value, dict)
    if kind == list[Object]:
        return _is_list_of_objects(value)
    if kind is float and isinstance(value, float):  # msgspec would refuse NumPy's subclass
        return True
    try:
        converted = msgspec.convert(value, kind)
        # The value must reach the engine's process: no integer beyond 64 bits, and no lone surrogate.
        msgspec.msgpack.encode(value, enc_hook=str)
    except (msgspec.ValidationError, OverflowError, UnicodeEncodeError):
        return False
    if isinstance(converted, list):
        # Refuse a tuple or a set at any depth: msgspec has made a list of it, and no list equals one.
        return converted == value
    return isinstance(value, int | str)  # not a decimal, which msgspec turns into a float


@cache
def _fields(struct: type[WireStruct]) -> list[tuple[FieldInfo, object]]:
    """Each field, with the type that it must have if it is given."""
    described = []
    for field in msgspec.structs.fields(struct):
        options = get_args(field.type) if get_origin(field.type) in (Union, UnionType) else [field.type]
        given = [option for option in options if option not in (NoneType, msgspec.UnsetType)]
        described.append((field, reduce(operator.or_, given)))
    return described


def _is_struct(kind: object) -> TypeGuard[type[WireStruct]]:
    return isinstance(kind, type) and issubclass(kind, WireStruct)


def _is_list_of_objects(value: object) -> TypeGuard[list[Object]]:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _mismatch(name: str, value: object, wanted: str) -> RequestError:
    return RequestError(f"{name} must be {wanted}, not {reprlib.repr(value)}")


def _describe(kind: object, plural: bool = False) -> str:
    if isinstance(kind, UnionType):
        return " or ".join(_describe(option, plural) for option in get_args(kind))
    if get_origin(kind) is list:
        return ("lists of " if plural else "a list of ") + _describe(get_args(kind)[0], plural=True)
    return _NAMES[get_origin(kind) or kind][plural]
