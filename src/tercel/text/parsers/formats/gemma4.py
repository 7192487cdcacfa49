"""Gemma 4's tool calls and reasoning. Arguments are like JSON, with bare keys and raw strings in special quotes."""

import json
import re

from tercel.text.parsers.lark import Lark, quoted
from tercel.text.parsers.named_tool_format import NamedToolFormat
from tercel.text.parsers.parameters import Schema, is_json
from tercel.text.parsers.reasoning_format import ReasoningFormat
from tercel.text.parsers.reply import ReplyBuilder
from tercel.text.parsers.scanner import Reading, Scanner
from tercel.text.parsers.tools import JsonObject

_QUOTE = '<|"|>'
_BARE_KEY = r'[^\s<":,{}\[\]]+'
_TYPES = ["string", "number", "boolean", "null", "array", "object"]


class Gemma4(NamedToolFormat):
    name = "gemma4"
    open_tag = "<|tool_call>"
    before_name = "call:"
    close_tag = "<tool_call|>"
    between_blocks = ""
    inner_tags = (_QUOTE,)
    end_token = "<|tool_response>"

    def matches(self, template: str) -> bool:
        return self.open_tag in template

    def write_arguments(self, arguments: JsonObject) -> str:
        return _write(arguments)

    def read_arguments(self, scanner: Scanner, reply: ReplyBuilder, name: str) -> Reading[None]:
        """Turn each bracket, key and value into JSON as it comes. JSON's own strings are taken too."""
        brackets: list[str] = []
        comma = ""  # written only once something follows it
        is_key = False
        while (character := (yield from _next_character(scanner, self.close_tag))) and (brackets or character == "{"):
            if character in "}]":
                yield from scanner.take()
                reply.add_arguments("}" if brackets.pop() == "{" else "]")
                if not brackets:
                    return
                comma = ""
            elif character in ",:":
                yield from scanner.take()
                comma = ", " if character == "," else ": "
                is_key = character == "," and brackets[-1] == "{"
            else:
                reply.add_arguments(comma)
                comma = ""
                if character in "{[":
                    brackets.append((yield from scanner.take()))
                    reply.add_arguments(character)
                    is_key = character == "{"
                else:
                    yield from self._read_scalar(scanner, reply, is_key)
        if not brackets:
            reply.add_arguments("{}")

    def arguments_rule(self, lark: Lark, schema: JsonObject) -> str:
        return _value_rule(lark, Schema.of(schema))

    def _read_scalar(self, scanner: Scanner, reply: ReplyBuilder, is_key: bool) -> Reading[None]:
        if (yield from scanner.accept(_QUOTE)):
            reply.add_arguments('"')
            space = yield from scanner.text_until(_QUOTE, reply.add_to_string)
            if space is not None:
                reply.add_to_string(space)
                reply.add_arguments('"')
        elif (yield from scanner.at('"')):
            yield from scanner.json_value(reply.add_arguments)
        else:
            parts: list[str] = []
            ends = [":" if is_key else ",", "}", "]", self.close_tag]
            if (yield from scanner.text_before(ends, parts.append)) is not None:
                word = "".join(parts)
                value = "null" if word == "None" else word  # the template writes Python's None
                reply.add_arguments(value if not is_key and is_json(value) else quoted(word))


class Gemma4Reasoning(ReasoningFormat):
    name = "gemma4"
    open_tag = "<|channel>"
    label = "thought"
    close_tag = "<channel|>"

    def matches(self, template: str) -> bool:
        return self.close_tag in template

    def is_on_by_default(self, template: str) -> bool:
        return True


def _next_character(scanner: Scanner, close_tag: str) -> Reading[str]:
    """Skip whitespace, and return the next character unread, or "" at the end of the call."""
    yield from scanner.space()
    return "" if (yield from scanner.at(close_tag)) else (yield from scanner.peek())


def _write(value: object) -> str:
    match value:
        case str():
            return _QUOTE + value + _QUOTE
        case dict():
            return "{" + ",".join(f"{_write_key(key)}:{_write(value[key])}" for key in _in_order(value)) + "}"
        case list():
            return "[" + ",".join(map(_write, value)) + "]"
    return json.dumps(value)


def _write_key(key: str) -> str:
    return key if re.fullmatch(_BARE_KEY, key) else _write(key)


def _in_order(members: JsonObject) -> list[str]:
    """Sort the keys as the template does, since that is the order that the model has learned."""
    return sorted(members, key=str.lower)


def _value_rule(lark: Lark, schema: Schema) -> str:
    variants = (schema if schema.keywords else Schema({"type": _TYPES}, schema.root)).variants
    return lark.recursive_rule(schema.key, lambda: " | ".join(_variant_rule(lark, variant) for variant in variants()))


def _variant_rule(lark: Lark, variant: Schema) -> str:
    """Return the expression in Gemma's own syntax or, for the keywords that only llguidance knows, in JSON."""
    match variant.keywords:
        case {"const": constant}:
            return lark.literal(_write(constant))
        case {"type": "string"} if variant.is_text:
            return f"{lark.literal(_QUOTE)} {lark.text_until(_QUOTE, variant.text_pattern(_QUOTE))}"
        case {"items": list() | False}:
            pass
        case {"type": "array"} if not variant.beyond("array", "items", "minItems", "maxItems"):
            return _array_rule(lark, variant)
        case {"type": "object"} if not variant.beyond("object", "properties", "required", "additionalProperties"):
            return _object_rule(lark, variant)
    return lark.json(variant.standalone())


def _array_rule(lark: Lark, schema: Schema) -> str:
    least = int(schema.keywords.get("minItems", 0))
    most = schema.keywords.get("maxItems")
    if most == 0:
        return '"[" "]"'
    item = _value_rule(lark, schema.child("items"))
    items = f'{item} ("," {item}){{{max(least - 1, 0)},{"" if most is None else int(most) - 1}}}'
    return f'"[" ({items}){"" if least else "?"} "]"'


def _object_rule(lark: Lark, schema: Schema) -> str:
    names = schema.member_names()
    listed = [
        (f'{lark.literal(_write_key(name))} ":" {_value_rule(lark, schema.member(name))}', names[name])
        for name in _in_order(names)
    ]
    other = None
    if schema.keywords.get("additionalProperties") is not False:
        key = lark.other_key(_BARE_KEY, names)
        other = f'{key} ":" {_value_rule(lark, schema.child("additionalProperties"))}'
    return f'"{{" {lark.members(listed, other, separator=",")} "}}"'
