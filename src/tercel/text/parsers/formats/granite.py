"""Granite 3's tool calls, a JSON list after one tag, and 3.3's reasoning. Granite 4 writes Hermes's calls."""

from tercel.text.parsers.formats.qwen3 import Qwen3
from tercel.text.parsers.json_tool_format import JsonToolFormat
from tercel.text.parsers.reasoning_format import ReasoningStart
from tercel.text.parsers.reply import ReplyBuilder
from tercel.text.parsers.scanner import Reading, Scanner


class Granite(JsonToolFormat):
    name = "granite"
    open_tag = "<|tool_call|>"
    after_open = "["
    separator = ", "
    before_close = "]"
    other_opening = "<tool_call>"  # Granite 3.1 writes this, whatever its template says

    def matches(self, template: str) -> bool:
        return self.open_tag in template


class GraniteReasoning(Qwen3):
    """Qwen3's reasoning, followed by an answer in <response> tags, which are removed."""

    name = "granite"

    def matches(self, template: str) -> bool:
        return super().matches(template) and "</response>" in template

    def read(self, scanner: Scanner, reply: ReplyBuilder, start: ReasoningStart, call_tag: str) -> Reading[None]:
        yield from super().read(scanner, reply, start, call_tag)
        if (yield from scanner.accept("<response>")):
            yield from scanner.space()
            yield from scanner.text_until("</response>", reply.add_content)
