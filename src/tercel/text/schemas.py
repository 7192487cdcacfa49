"""Turns a client's JSON schema into one that the grammar engine accepts."""

import json
import logging
import re
import time
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache, partial
from typing import Any, TypeAlias

from tercel.core.errors import RequestError
from tercel.core.reading import Reading, SlowBody, current_reading, stop_if_abandoned
from tercel.core.request import MAX_GRAMMAR_CHARACTERS
from tercel.sampling.grammar import COMPILE_SECONDS, schema_error

logger = logging.getLogger("tercel")

MAX_SCHEMA_DEPTH = 64
_QUICK_SECONDS = 0.5  # enough for hundreds of ordinary schemas
_MAX_KEY_PATTERN = 1024  # characters; a pattern made from an enum is copied to each place that refers to the enum

Schema: TypeAlias = dict[str, Any]
Rewrite: TypeAlias = Callable[[Schema], Schema]  # rewrites one schema object, but not the schemas nested in it
FindError: TypeAlias = Callable[[Schema], str | None]

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_DATA_KEYWORDS = ("const", "enum", "default", "examples")  # their values are not schemas
_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")  # their keys are not keywords
_NEVER_ENFORCED = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("not", "if", "then", "else", "$dynamicRef", "$recursiveRef"),
)
_SOMETIMES_ENFORCED = ("pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_ANNOTATIONS = ("$schema", "$vocabulary", "$dynamicAnchor", "$recursiveAnchor", "contentSchema", "deprecated")
_ALWAYS_TRUE: dict[str, list[object]] = {
    "uniqueItems": [False],
    "propertyNames": [True, {}, {"type": "string"}],
    **{keyword: [{}] for keyword in ("dependencies", "dependentRequired", "dependentSchemas")},
    **{keyword: [True, {}] for keyword in ("unevaluatedItems", "unevaluatedProperties")},
}


def enforceable(schema: Mapping[str, Any], strict: bool, name: str) -> Schema:
    """Return a schema that compiles. Errors call it `name`.

    An unknown `format` is an annotation. A keyword that cannot be enforced is an error with `strict`. Otherwise it is
    relaxed and logged, and every value of the given schema is still allowed. A malformed schema is always an error.
    """
    try:
        source = _enforceable_source(schema_source(schema, name), strict, current_reading().salt)
    except _Unenforceable as error:
        raise RequestError(f"{name} {error}") from None
    result: Schema = json.loads(source)
    return result


def schema_source(schema: object, name: str) -> str:
    """Write a schema as JSON, within the limits on size and depth. Errors call it `name`."""
    try:
        source = json.dumps(schema, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"{name} is not valid JSON: {error}") from None
    if len(source) > (limit := MAX_GRAMMAR_CHARACTERS["json_schema"]):
        raise RequestError(f"{name} has {len(source)} characters; the limit is {limit}")
    level = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        level = [child for node in level for child in _nested(node)]
    if level:
        raise RequestError(f"{name} is nested more than {MAX_SCHEMA_DEPTH} levels deep")
    return source


class _Unenforceable(Exception):
    """Its message continues a sentence that starts with the schema's name."""


@lru_cache(maxsize=256)  # an agent sends the same tools in every turn
def _enforceable_source(source: str, strict: bool, _salt: Hashable) -> str:
    schema = json.loads(source)
    find_error = partial(_error_in_time, current_reading())
    if find_error(schema) is None:
        return source
    schema = _everywhere(schema, _without_no_op_keywords, partial(_names_as_pattern, schema))
    relaxed, keywords = _relax(schema, find_error)
    if keywords and strict:
        raise _Unenforceable(f"has {', '.join(keywords)}, which cannot be enforced here; remove that, or unset strict")
    if keywords:
        logger.warning("A JSON schema without strict was relaxed. These are not enforced: %s", ", ".join(keywords))
    return json.dumps(relaxed)


def _error_in_time(reading: Reading, schema: Schema) -> str | None:
    """Return `schema_error(schema)`, or raise if this request's schema checks have used up their time.

    One check cannot be interrupted, but a request may need thousands, so the time is tested before each.
    """
    stop_if_abandoned()
    now = time.monotonic()
    reading.schemas_started = reading.schemas_started or now
    seconds = now - reading.schemas_started
    if reading.must_be_quick and seconds > _QUICK_SECONDS:
        raise SlowBody
    if seconds > COMPILE_SECONDS:
        raise RequestError(f"checking the call's JSON schemas took more than {COMPILE_SECONDS:g} seconds")
    return schema_error(schema)


def _relax(schema: Schema, find_error: FindError) -> tuple[Schema, list[str]]:
    """Return the schema with only the relaxations that it needs, and the keywords that they change."""
    needed: list[Rewrite] = []
    relaxed = schema
    rewrites = (rewrite for rewrite in _relaxations(find_error) if _everywhere(relaxed, rewrite) != relaxed)
    while (error := find_error(relaxed)) is not None:
        rewrite = next(rewrites, None)
        if rewrite is None:
            raise _Unenforceable(f"cannot be used: {error}")
        needed.append(rewrite)
        relaxed = _everywhere(relaxed, rewrite)
    for rewrite in needed[:-1]:  # the last rewrite was needed, but an earlier one may have been unnecessary
        others = [other for other in needed if other is not rewrite]
        if find_error(_everywhere(schema, *others)) is None:
            needed = others
    keywords: set[str] = set()
    return _everywhere(schema, *(partial(_recording, rewrite, keywords) for rewrite in needed)), sorted(keywords)


def _recording(rewrite: Rewrite, removed: set[str], node: Schema) -> Schema:
    rewritten = rewrite(node)
    removed.update(node.keys() - rewritten.keys())
    return rewritten


def _everywhere(node: Any, *rewrites: Rewrite) -> Any:
    """Rewrite each schema object in `node`. Unknown keywords are entered too, because a `$ref` may point into one."""
    if isinstance(node, list):
        return [_everywhere(item, *rewrites) for item in node]
    if not isinstance(node, dict):
        return node
    for rewrite in rewrites:
        node = rewrite(node)
    result = {}
    for key, value in node.items():
        if key in _DATA_KEYWORDS:
            result[key] = value
        elif key in _MAP_KEYWORDS and isinstance(value, dict):
            result[key] = {name: _everywhere(inner, *rewrites) for name, inner in value.items()}
        else:
            result[key] = _everywhere(value, *rewrites)
    return result


def _without_no_op_keywords(node: Schema) -> Schema:
    """Drop the keywords that rule nothing out."""
    no_ops = [key for key, value in node.items() if key in _ANNOTATIONS or value in _ALWAYS_TRUE.get(key, ())]
    if isinstance(node.get("format"), str) and node["format"] not in _FORMATS:
        no_ops.append("format")
    return _without(node, *no_ops)


def _names_as_pattern(root: Schema, node: Schema) -> Schema:
    """Turn `propertyNames` with an enum or a pattern into `patternProperties`, as for Pydantic's `dict[Enum, ...]`."""
    names = node.get("propertyNames")
    if not isinstance(names, dict) or node.keys() & {"properties", "patternProperties"}:
        return node
    if list(names) == ["$ref"] and isinstance(root.get("$defs"), dict):
        names = root["$defs"].get(str(names["$ref"]).removeprefix("#/$defs/"))
    match names:
        case {"enum": [*keys], **rest} if keys and all(isinstance(key, str) for key in keys):
            pattern = f"^({'|'.join(map(re.escape, keys))})$"
        case {"pattern": str(pattern), **rest}:
            pass
        case _:
            return node
    if rest.keys() - {"type", "title", "description"} or len(pattern) > _MAX_KEY_PATTERN:
        return node
    values = {"patternProperties": {pattern: node.get("additionalProperties", True)}, "additionalProperties": False}
    return _without(node, "propertyNames") | values


def _without(node: Schema, *keywords: str) -> Schema:
    return {key: value for key, value in node.items() if key not in keywords}


def _without_unsupported(node: Schema) -> Schema:
    return _without(node, *_NEVER_ENFORCED)


def _one_of_as_any_of(node: Schema) -> Schema:
    if isinstance(node.get("$ref"), str):
        node = node | {"$ref": node["$ref"].replace("/oneOf/", "/anyOf/")}
    if "oneOf" not in node:
        return node
    if "anyOf" in node:
        return _without(node, "oneOf")
    return {"anyOf" if key == "oneOf" else key: value for key, value in node.items()}


def _without_bad_values(find_error: FindError, node: Schema) -> Schema:
    """Drop keywords whose values llguidance refuses: a lookahead, a bound of 1e308, draft 3's `required: true`."""
    bad = [key for key in _SOMETIMES_ENFORCED if key in node and find_error({key: node[key]})]
    if isinstance(node.get("required"), bool):
        bad.append("required")
    return _without(node, *bad)


def _without_property_counts(node: Schema) -> Schema:
    return _without(node, "minProperties", "maxProperties")


def _without_pattern_properties(node: Schema) -> Schema:
    """Drop `patternProperties`, and also `additionalProperties`, which would now apply to the names that matched."""
    return _without(node, "patternProperties", "additionalProperties") if "patternProperties" in node else node


def _without_outside_reference(node: Schema) -> Schema:
    reference = node.get("$ref")
    return _without(node, "$ref") if isinstance(reference, str) and not reference.startswith("#") else node


def _reference_alone(node: Schema) -> Schema:
    """Drop the object keywords beside a `$ref`, since llguidance cannot combine a cyclic reference with them."""
    return _without(node, "type", "properties", "required", "additionalProperties") if "$ref" in node else node


def _relaxations(find_error: FindError) -> list[Rewrite]:
    return [
        _without_unsupported,
        _one_of_as_any_of,
        partial(_without_bad_values, find_error),
        _without_property_counts,
        _without_outside_reference,
        _without_pattern_properties,
        _reference_alone,
    ]


def _nested(node: object) -> list[object]:
    """The objects and lists directly inside a JSON value."""
    if not isinstance(node, dict | list):
        return []
    children = node.values() if isinstance(node, dict) else node
    return [child for child in children if isinstance(child, dict | list)]
