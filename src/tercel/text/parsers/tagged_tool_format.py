"""The base class of the tool formats that put each argument's key and value between tags."""

import json
from collections.abc import Mapping, Sequence, Set
from typing import ClassVar

from tercel.text.parsers.lark import Lark, quoted
from tercel.text.parsers.named_tool_format import NamedToolFormat
from tercel.text.parsers.parameters import Schema, is_json, python_as_json, type_of
from tercel.text.parsers.reply import ReplyBuilder
from tercel.text.parsers.scanner import Reading, Scanner
from tercel.text.parsers.tools import JsonObject

_ANY_KEY = r"[^<>\s]+"


class TaggedToolFormat(NamedToolFormat):
    """Writes a string as it is, and any other value as JSON. So only the tool's schema tells "1" from 1."""

    before_key: str
    after_key: str
    before_value = ""
    after_value: str
    padding = ""  # on each side of a value
    after_argument = ""
    forgets_to_close = False  # the model sometimes leaves out `after_value`
    spellings: ClassVar[Mapping[str, str]] = {}  # JSON literal -> the model's spelling of it, such as True

    @property
    def arguments_tag(self) -> str:
        return self.before_key

    def write_arguments(self, arguments: JsonObject) -> str:
        written = ""
        for key, value in arguments.items():
            text = value if isinstance(value, str) else self._spelled(value)
            written += self.before_key + key + self.after_key + self.before_value
            written += self.padding + text + self.padding + self.after_value + self.after_argument
        return written

    def read_arguments(self, scanner: Scanner, reply: ReplyBuilder, name: str) -> Reading[None]:
        objects = Schema.of(reply.functions.get(name, {}).get("parameters")).variants()
        unread = {key for schema in objects for key in schema.properties}
        comma = ""
        reply.add_arguments("{")
        while (yield from scanner.accept(self.before_key)):
            parts: list[str] = []
            yield from scanner.text_until(self.after_key, parts.append)
            if not (yield from scanner.accept_words(self.before_value)) or not (yield from scanner.peek()):
                break
            key = "".join(parts).strip()
            reply.add_arguments(f"{comma}{quoted(key)}: ")
            comma = ", "
            unread.discard(key)
            variants = _variants_of_member(objects, key)
            if not (yield from self._read_value(scanner, reply, variants, unread, name in reply.enforced)):
                return
            yield from scanner.space()
        # Arguments that were cut off stay broken JSON, so that no client runs half a call.
        yield from scanner.at(self.after_arguments, self.close_tag)
        if not (yield from scanner.at_cut()):
            reply.add_arguments("}")

    def arguments_rule(self, lark: Lark, schema: JsonObject) -> str:
        return lark.either(self._object_rule(lark, variant) for variant in Schema.of(schema).variants())

    def unenforced(self, schema: JsonObject) -> list[str]:
        handled = ("properties", "required", "additionalProperties")
        return sorted({word for variant in Schema.of(schema).variants() for word in variant.beyond("object", *handled)})

    def _spelled(self, value: object) -> str:
        text = json.dumps(value, ensure_ascii=False)
        return self.spellings.get(text, text)

    def _read_value(
        self, scanner: Scanner, reply: ReplyBuilder, variants: Sequence[Schema], unread: Set[str], is_enforced: bool
    ) -> Reading[bool]:
        """Read a value, and return whether it was complete. A plain string streams; others are sent when they end."""
        yield from scanner.accept(self.padding)
        streams = all(variant.is_text and variant.keywords.get("type") == "string" for variant in variants)
        parts: list[str] = []
        emit = reply.add_to_string if streams else parts.append
        reply.add_arguments('"' if streams else "")
        may_be_unclosed = self.forgets_to_close and not is_enforced
        tags = [self.after_value, *([self.before_key, self.after_arguments] if may_be_unclosed else [])]
        while (space := (yield from scanner.text_before(tags, emit))) is not None:
            is_closed = yield from scanner.accept(self.after_value)
            if is_closed or (space.endswith(self.padding) and (yield from self._at_next_part(scanner, unread))):
                emit(space.removesuffix(self.padding))
                reply.add_arguments('"' if streams else self._as_json("".join(parts), variants, is_enforced))
                return True
            emit(space + (yield from scanner.take()))
        return False

    def _at_next_part(self, scanner: Scanner, unread: Set[str]) -> Reading[str]:
        """Look for one of the tool's `unread` keys, or the end of the call. Any other tag is a value's own text."""
        keys = (self.before_key + key + self.after_key for key in unread)
        return (yield from scanner.at(*keys, self.after_arguments + self.before_close + self.close_tag))

    def _as_json(self, text: str, variants: Sequence[Schema], is_enforced: bool) -> str:
        """Give a value the type that its schema asks for. If the schema allows both, 1 is a number."""
        source = text.strip()
        source = next((usual for usual, own in self.spellings.items() if own == source), source)
        strings = [variant for variant in variants if variant.allows("string")]
        if any(variant.keywords.get("const") == text for variant in strings):
            return quoted(text)
        if not is_json(source):
            return quoted(text) if strings else python_as_json(source) or quoted(text)
        kind = type_of(json.loads(source))
        if kind == "string":
            # The quotes are part of the value, unless a grammar required them or the schema lists the allowed strings.
            is_raw = any(one.is_text or not (is_enforced or one.keywords.keys() & {"const", "enum"}) for one in strings)
            return quoted(text) if is_raw else source
        return source if not strings or any(variant.allows(kind) for variant in variants) else quoted(text)

    def _object_rule(self, lark: Lark, schema: Schema) -> str:
        names = schema.member_names()
        listed = [(self._argument_rule(lark, quoted(name), schema.member(name)), names[name]) for name in names]
        other = None
        if schema.keywords.get("additionalProperties") is not False:
            key = lark.other_key(_ANY_KEY, names)
            other = self._argument_rule(lark, key, schema.child("additionalProperties"))
        return lark.members(listed, other, separator="")

    def _argument_rule(self, lark: Lark, key: str, schema: Schema) -> str:
        value = lark.either(rule for variant in schema.variants() for rule in self._value_rules(lark, variant))
        after_key = lark.literal(self.after_key + self.before_value + self.padding)
        head = f"{lark.literal(self.before_key)} {key} {after_key}"
        return lark.rule(f"{head} {value} {lark.literal(self.after_argument)}")

    def _value_rules(self, lark: Lark, variant: Schema) -> list[str]:
        """Return expressions for a value and its closing tag. A string with a pattern or a format is JSON."""
        if variant.is_text and (variant.keywords.get("type") == "string" or not variant.keywords):
            return [lark.text_until(self.after_value, variant.text_pattern(self.after_value, self.padding))]
        match variant.keywords:
            case {"const": str(text)}:
                values = [quoted(text)]
            case {"const": constant}:
                values = [quoted(self._spelled(constant)), quoted(json.dumps(constant, ensure_ascii=False))]
            case {"type": "boolean" | "null" as kind}:
                own = [text for usual, text in self.spellings.items() if type_of(json.loads(usual)) == kind]
                values = [lark.json(variant.standalone()), *map(quoted, own)]
            case _:
                values = [lark.json(variant.standalone())]
        return [f"{value} {lark.literal(self.padding + self.after_value)}" for value in values]


def _variants_of_member(objects: Sequence[Schema], key: str) -> list[Schema]:
    """Return a member's possible schemas in a union of objects. Objects that do not describe it are ignored."""
    members = [schema.member(key) for schema in objects]
    described = [member for member in members if member.keywords] or [Schema.of({})]
    return [variant for member in described for variant in member.variants()]
