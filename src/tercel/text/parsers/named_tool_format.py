"""The base class of the tool formats in which a call is a function's bare name, and then its arguments."""

import json
import re

from tercel.text.parsers.lark import Lark, quoted
from tercel.text.parsers.reply import ReplyBuilder
from tercel.text.parsers.scanner import Reading, Scanner
from tercel.text.parsers.tool_format import ToolFormat
from tercel.text.parsers.tools import JsonObject

_NAME_CHARACTER = re.compile(r"[\w.:/-]")


class NamedToolFormat(ToolFormat):
    """Spells a call as `before_name`, the name, `after_name`, the arguments and `after_arguments`.

    The arguments are JSON, unless a subclass overrides `arguments_tag` and the three methods for them.
    """

    before_name = ""
    after_name = ""
    after_arguments = ""

    @property
    def arguments_tag(self) -> str:
        """What arguments start with."""
        return "{"

    def write_arguments(self, arguments: JsonObject) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def read_arguments(self, scanner: Scanner, reply: ReplyBuilder, name: str) -> Reading[None]:
        """Read a call's arguments, and add them to the reply as JSON."""
        if (yield from scanner.at("{")):
            yield from scanner.json_value(reply.add_arguments)
        else:
            reply.add_arguments("{}")

    def arguments_rule(self, lark: Lark, schema: JsonObject) -> str:
        return lark.json(schema)

    def write_call(self, name: str, arguments: JsonObject) -> str:
        return self.before_name + name + self.after_name + self.write_arguments(arguments) + self.after_arguments

    def read_block(self, scanner: Scanner, reply: ReplyBuilder) -> Reading[None]:
        while (yield from self._read_call(scanner, reply)):
            yield from scanner.space()
            closed = yield from scanner.accept(self.close_tag)
            yield from scanner.space()
            scanner.forget()
            if closed or self.separator is None:
                return

    def call_rule(self, lark: Lark, name: str, schema: JsonObject) -> str:
        head = f"{lark.literal(self.before_name)} {quoted(name)} {lark.literal(self.after_name)}"
        return f"{head} {self.arguments_rule(lark, schema)} {lark.literal(self.after_arguments)}"

    def read_after_name(self, scanner: Scanner, reply: ReplyBuilder) -> Reading[bool]:
        return (yield from scanner.accept_words(self.after_name))

    def _read_call(self, scanner: Scanner, reply: ReplyBuilder) -> Reading[bool]:
        """Tell whether there was a call. It begins only once its arguments or its end are in sight."""
        if not (yield from scanner.accept_words(self.before_name)):
            return False
        yield from scanner.space()
        name = yield from read_name(scanner, reply)
        if not name or not (yield from self.read_after_name(scanner, reply)):
            return False
        yield from scanner.space()
        if not (yield from scanner.at(self.arguments_tag, self.after_arguments.strip(), self.close_tag)):
            return False
        reply.begin_call(name)
        yield from self.read_arguments(scanner, reply, name)
        yield from scanner.accept_words(self.after_arguments)
        return True


def read_name(scanner: Scanner, reply: ReplyBuilder) -> Reading[str]:
    """Read a function's name. Only an offered one may hold unusual characters, such as spaces."""
    name = ""
    while character := (yield from scanner.peek()):
        longer = name + character
        if not _NAME_CHARACTER.match(character) and not any(known.startswith(longer) for known in reply.functions):
            break
        name += yield from scanner.take()
    return name
