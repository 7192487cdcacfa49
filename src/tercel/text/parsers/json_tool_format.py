"""The base class of the tool formats in which a call is a JSON object with a name and arguments."""

import json
from collections.abc import Sequence
from functools import partial

from tercel.sampling.grammar import prepare_schema
from tercel.text.parsers.reply import ReplyBuilder
from tercel.text.parsers.scanner import Reading, Scanner
from tercel.text.parsers.tool_format import ToolFormat
from tercel.text.parsers.tools import Schemas
from tercel.text.tokenizer import Tokenizer


class JsonToolFormat(ToolFormat):
    """Spells a block as `open_tag`, `after_open`, the calls with separators, `before_close` and `close_tag`."""

    after_open = ""
    before_close = ""
    separator: str | None = None  # None: each call has a block of its own
    arguments_key = "arguments"

    def write(self, calls: Sequence[tuple[str, object]]) -> str:
        objects = [json.dumps({"name": name, self.arguments_key: value}, ensure_ascii=False) for name, value in calls]
        blocks = objects if self.separator is None else [self.separator.join(objects)]
        opening = self.open_tag + self.after_open
        closing = self.before_close + self.close_tag
        return "\n".join(opening + block + closing for block in blocks)

    def read_calls(self, scanner: Scanner, reply: ReplyBuilder, opening: str) -> Reading[None]:
        """Read one call, or a list of calls. Models mix these forms up, so every format takes both."""
        calls_before = reply.call_count
        with scanner.recording() as unused:  # content, unless it leads to a call
            unused.append(opening)
            yield from scanner.space(also="[")
            while (yield from scanner.accept("{")):
                if not (yield from _read_call(scanner, reply)):
                    break
                unused.clear()
                yield from scanner.space(also=",;")
            else:
                yield from scanner.space(also="]")
                closed = bool(self.close_tag) and (yield from scanner.accept(self.close_tag))
                if closed or reply.call_count > calls_before:
                    yield from scanner.space()
                    unused.clear()
        reply.add_content("".join(unused))

    def call_rules(self, tokenizer: Tokenizer, schemas: Schemas, parallel: bool) -> list[str]:
        literal = partial(self.literal, tokenizer)
        more_calls = ""
        more_blocks = ""
        if parallel and self.separator:
            more_calls = f"({literal(self.separator)} call)*"
        elif parallel:
            more_blocks = rf'("\n" {literal(self.open_tag)} block)*'
        closing = f"{literal(self.before_close)} {literal(self.close_tag)}"
        rules = [
            f"calls: block {more_blocks}",
            f"block: {literal(self.after_open)} call {more_calls} {closing}",
            "call: " + " | ".join(f"call_{index}" for index in range(len(schemas))),
        ]
        key = json.dumps(self.arguments_key)
        for index, (name, schema) in enumerate(schemas.items()):
            # These are JSON's own lexemes. The lexer is greedy, so a longer one would shut out an answer that is JSON.
            head = ["{", '"name"', ": ", json.dumps(name, ensure_ascii=False), ", ", key, ": "]
            rules.append(f'call_{index}: {" ".join(map(literal, head))} arguments_{index} "}}"')
            rules.append(f"arguments_{index}: %json {prepare_schema(schema)}")
        return rules


def _read_call(scanner: Scanner, reply: ReplyBuilder) -> Reading[bool]:
    """Read the members of one object, in any order, and tell whether it was a call of an offered function."""
    named = False
    has_arguments = False
    early_arguments: list[str] = []  # arguments stream only once the name is known
    while (key := (yield from _read_key(scanner))) is not None:
        if key == "name" and not named:
            name = yield from _read_string(scanner)
            if name is None or name not in reply.functions:
                return False
            named = True
            reply.begin_call(name)
            reply.add_arguments("".join(early_arguments))
        elif key in ("arguments", "parameters") and not has_arguments:
            has_arguments = True
            emit = reply.add_arguments if named else early_arguments.append
            if (yield from scanner.peek()) == "{":
                yield from scanner.json_value(emit)
            else:  # null, or JSON inside a string
                quoted = yield from _read_string(scanner)
                emit(quoted or "{}")
        else:
            yield from scanner.json_value(lambda _: None)
    if named and not has_arguments:
        reply.add_arguments("{}")
    yield from scanner.accept("}")
    return named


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
