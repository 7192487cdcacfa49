"""Looks into a tool's JSON schema, for the formats that do not write their arguments as JSON."""

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from tercel.text.parsers.lark import ANY_TEXT, quoted
from tercel.text.parsers.tools import JsonObject

# The keywords that constrain values, by the type that they apply to.
_CONSTRAINTS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "additionalItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"},
}
_COMBINATIONS = {"$ref", "anyOf", "oneOf", "allOf", "enum", "const"}
_KEYWORDS = {"type"}.union(_COMBINATIONS, *_CONSTRAINTS.values())
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MAX_VARIANTS = 256  # a larger union stays whole


@dataclass(frozen=True, slots=True)
class Schema:
    """A part of a tool's parameters. It may be malformed, since only schemas that are enforced get checked."""

    keywords: JsonObject  # without annotations
    root: JsonObject  # where references point

    @classmethod
    def of(cls, node: object, root: JsonObject | None = None) -> "Schema":
        given = node if isinstance(node, Mapping) else {}
        return cls({key: value for key, value in given.items() if key in _KEYWORDS}, given if root is None else root)

    def variants(self) -> list["Schema"]:
        """Split unions and follow references, to schemas of one constant or one type where that is possible."""
        found: list[Schema] = []
        waiting = [self]
        seen: set[str] = set()  # references may form a cycle
        while waiting:
            schema = waiting.pop()
            if schema.key not in seen:
                seen.add(schema.key)
                parts = schema._split()
                if parts is None or len(seen) + len(waiting) + len(parts) > _MAX_VARIANTS:
                    found.append(schema)
                else:
                    waiting += reversed(parts)
        return found or [self]

    @property
    def key(self) -> str:
        """A cheap identity for this schema. It is made of `id`s, so it is valid only while `root` is alive."""
        return str((id(self.root), *((keyword, id(value)) for keyword, value in self.keywords.items())))

    def allows(self, kind: str) -> bool:
        """Tell whether a variant's type admits values of this JSON type."""
        own = type_of(self.keywords["const"]) if "const" in self.keywords else self.keywords.get("type", kind)
        kinds = own if isinstance(own, list) else [own]
        return kind in kinds or (kind == "integer" and "number" in kinds)

    def beyond(self, kind: str, *handled: str) -> list[str]:
        """Return the keywords, other than `handled`, that constrain a variant's values of this type."""
        return sorted(self.keywords.keys() & (_CONSTRAINTS[kind] | _COMBINATIONS) - set(handled))

    @property
    def is_text(self) -> bool:
        """Whether a variant allows any string of the right length."""
        return self.allows("string") and not self.beyond("string", "minLength", "maxLength")

    def text_pattern(self, end_tag: str, ending: str = "") -> str:
        """Return Lark for a string of the right length, and the `ending` that stands between it and `end_tag`."""
        least = int(self.keywords.get("minLength", 0))
        most = int(self.keywords["maxLength"]) if "maxLength" in self.keywords else ""
        if (least, most) == (0, ""):
            return ANY_TEXT
        return f"(/(?s:.{{{least},{most}}})/ & ~({ANY_TEXT} {quoted(end_tag)} {ANY_TEXT})) {quoted(ending)}"

    def child(self, keyword: str) -> "Schema":
        return Schema.of(self.keywords.get(keyword), self.root)

    @property
    def properties(self) -> JsonObject:
        listed = self.keywords.get("properties")
        return listed if isinstance(listed, Mapping) else {}

    def member(self, name: str) -> "Schema":
        """Return the schema of an object's member."""
        if name in self.properties:
            return Schema.of(self.properties[name], self.root)
        return self.child("additionalProperties")

    def member_names(self) -> dict[str, bool]:
        """Return the names that a checked object schema lists, each with whether it is required."""
        listed = {name: False for name, node in self.properties.items() if node is not False}
        return listed | dict.fromkeys(self.keywords.get("required", []), True)

    def standalone(self) -> JsonObject:
        """Return a JSON schema that brings along whatever this part refers to."""
        references: list[str] = []

        def renamed(node: Any) -> Any:
            if isinstance(node, list):
                return list(map(renamed, node))
            if not isinstance(node, Mapping):
                return node
            copy = {key: renamed(value) for key, value in node.items()}
            if isinstance(reference := node.get("$ref"), str) and self._target(reference) is not None:
                references.extend([] if reference in references else [reference])
                copy["$ref"] = f"#/$defs/{references.index(reference)}"
            return copy

        schema: dict[str, Any] = renamed(self.keywords)
        for index, reference in enumerate(references):  # the list grows meanwhile
            target = Schema.of(self._target(reference), self.root)
            schema.setdefault("$defs", {})[str(index)] = renamed(target.keywords)
        return schema

    def _split(self) -> list["Schema"] | None:
        match self.keywords:
            case {"const": _}:
                return None
            case {"enum": list(values)} if len(values) < _MAX_VARIANTS:
                return [Schema({"const": value}, self.root) for value in values if self.allows(type_of(value))]
            case {"$ref": str(reference)} if (target := self._target(reference)) is not None:
                return self._replacing("$ref", [target])
            case {"anyOf": list(branches)}:
                return self._replacing("anyOf", branches)
            case {"oneOf": list(branches)}:  # one that is enforced has branches that rule one another out
                return self._replacing("oneOf", branches)
            case {"allOf": [only]}:
                return self._replacing("allOf", [only])
            case {"type": list(kinds)}:
                return self._replacing("type", [{"type": kind} for kind in kinds])
        return None

    def _replacing(self, keyword: str, branches: list[Any]) -> list["Schema"] | None:
        """Put each branch in the place of `keyword`, unless one would overwrite a keyword beside that."""
        if len(branches) > _MAX_VARIANTS:
            return None
        others = {key: value for key, value in self.keywords.items() if key != keyword}
        parts = [Schema.of(branch, self.root).keywords for branch in branches if branch is not False]
        if any(others.get(key, value) != value for part in parts for key, value in part.items()):
            return None
        return [Schema({**others, **part}, self.root) for part in parts]

    def _target(self, reference: str) -> object:
        """Return what a local reference points at, or None."""
        start, *steps = unquote(reference).split("/")
        node: Any = self.root if start == "#" else None
        for step in steps:
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node)}
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
        return node


def type_of(value: object) -> str:
    """Return a value's JSON type."""
    return _TYPES.get(type(value), "null")


def python_as_json(text: str) -> str | None:
    """Rewrite a Python literal as JSON, or return None. Some templates taught their models that spelling."""
    try:
        source = json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)
        source.encode()  # raises for a lone surrogate, which no response could carry
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None
    return source


def is_json(text: str) -> bool:
    """Tell whether text is JSON. Python's parser alone would also take NaN and Infinity."""
    try:
        json.loads(text, parse_constant=int)
    except (ValueError, RecursionError):
        return False
    return True
