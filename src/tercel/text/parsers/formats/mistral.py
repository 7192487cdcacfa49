"""Mistral's tool calls and reasoning. Older models write a JSON list, and newer ones a name before each object."""

from tercel.text.parsers.json_tool_format import JsonToolFormat
from tercel.text.parsers.named_tool_format import NamedToolFormat, read_name
from tercel.text.parsers.reasoning_format import ReasoningFormat
from tercel.text.parsers.reply import ReplyBuilder
from tercel.text.parsers.scanner import Reading, Scanner

_CALL_ID = "[CALL_ID]"


class MistralList(JsonToolFormat):
    name = "mistral"
    open_tag = "[TOOL_CALLS]"
    after_open = "["
    separator = ", "
    before_close = "]"

    def matches(self, template: str) -> bool:
        return self.open_tag in template and Mistral.after_name not in template


class Mistral(NamedToolFormat):
    """The newer form. It parses the older one too, so `mistral` selects it when the template matches neither."""

    name = "mistral"
    open_tag = "[TOOL_CALLS]"
    after_name = "[ARGS]"
    between_blocks = ""
    inner_tags = (after_name, _CALL_ID)

    def matches(self, template: str) -> bool:
        return self.open_tag in template and self.after_name in template

    def read_block(self, scanner: Scanner, reply: ReplyBuilder) -> Reading[None]:
        yield from scanner.space()
        if (yield from scanner.peek()) == "[":
            yield from MistralList().read_block(scanner, reply)
        else:
            yield from super().read_block(scanner, reply)

    def read_after_name(self, scanner: Scanner, reply: ReplyBuilder) -> Reading[bool]:
        if (yield from scanner.accept(_CALL_ID)):
            yield from read_name(scanner, reply)
        yield from scanner.accept(self.after_name)
        return True


class MistralReasoning(ReasoningFormat):
    name = "mistral"
    open_tag = "[THINK]"
    close_tag = "[/THINK]"

    def matches(self, template: str) -> bool:
        return self.close_tag in template

    def is_on_by_default(self, template: str) -> bool:
        return True
