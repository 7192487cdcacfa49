"""The base class of the tool formats in which a call is a JSON object with a name and arguments."""

import json
from collections.abc import Callable

from tercel.text.parsers.lark import Lark, quoted
from tercel.text.parsers.reply import ReplyBuilder
from tercel.text.parsers.scanner import Reading, Scanner, ignore
from tercel.text.parsers.tool_format import ToolFormat
from tercel.text.parsers.tools import JsonObject


class JsonToolFormat(ToolFormat):
    arguments_key = "arguments"

    def write_call(self, name: str, arguments: JsonObject) -> str:
        return json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)

    def read_block(self, scanner: Scanner, reply: ReplyBuilder) -> Reading[None]:
        """Read one call, or a list of calls. Models mix these forms up, so every format takes both."""
        calls_before = reply.call_count
        yield from scanner.space(also="[")
        while (yield from scanner.accept("{")):
            if not (yield from self._read_call(scanner, reply)):
                return
            scanner.forget()
            yield from scanner.space(also=",;")
        yield from scanner.space(also="]")
        if (yield from scanner.accept(self.close_tag)) or reply.call_count > calls_before:
            yield from scanner.space()
            scanner.forget()

    def call_rule(self, lark: Lark, name: str, schema: JsonObject) -> str:
        # The call's start is split into JSON's own lexemes. The lexer is greedy, so one long lexeme would rule out a
        # JSON answer that starts in the same way.
        head = ["{", '"name"', ": ", quoted(name), ", ", quoted(self.arguments_key), ": "]
        return f'{" ".join(map(quoted, head))} {lark.json(schema)} "}}"'

    def _read_call(self, scanner: Scanner, reply: ReplyBuilder) -> Reading[bool]:
        """Read the members of one object, in any order, and tell whether it was a call.

        In a format without tags, an object that names no offered function is a call only if it has arguments.
        """
        name = None
        begun = False
        has_arguments = False
        early_arguments: list[str] = []  # arguments stream only once the call has begun
        while (key := (yield from _read_key(scanner))) is not None:
            starts_arguments = key in ("arguments", "parameters") and not has_arguments
            has_arguments |= starts_arguments
            if key == "name" and name is None:
                name = yield from _read_string(scanner)
                if not name:
                    return False
            elif not starts_arguments:
                yield from scanner.json_value(ignore)
            if name and not begun and (self.open_tag or name in reply.functions or has_arguments):
                begun = True
                reply.begin_call(name)
                reply.add_arguments("".join(early_arguments))
            if starts_arguments:
                yield from _read_arguments(scanner, reply.add_arguments if begun else early_arguments.append)
        if begun and not has_arguments and not (yield from scanner.at_cut()):
            reply.add_arguments("{}")
        yield from scanner.accept("}")
        return begun


def _read_arguments(scanner: Scanner, emit: Callable[[str], None]) -> Reading[None]:
    """Pass on arguments that are an object, or JSON inside a string. Any other value, such as null, becomes {}."""
    if (yield from scanner.peek()) == "{":
        yield from scanner.json_value(emit)
        return
    inside_string = yield from _read_string(scanner)
    if inside_string or not (yield from scanner.at_cut()):
        emit(inside_string or "{}")


def _read_key(scanner: Scanner) -> Reading[str | None]:
    yield from scanner.space(also=",")
    if (yield from scanner.peek()) != '"':
        return None
    key = yield from _read_string(scanner)
    yield from scanner.space(also=":")
    return key


def _read_string(scanner: Scanner) -> Reading[str | None]:
    """Read a JSON value, and return it if it is a string."""
    parts: list[str] = []
    yield from scanner.json_value(parts.append)
    if parts[:1] != ['"']:
        return None
    try:
        text: str = json.loads("".join(parts))
        text.encode()  # raises for a lone surrogate, which no response could carry
    except ValueError:
        return None
    return text
