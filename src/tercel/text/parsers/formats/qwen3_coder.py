"""Qwen3-Coder's tool calls, which Qwen3.5 and later write too: a function and its parameters, in tags like XML's."""

from collections.abc import Mapping
from typing import ClassVar

from tercel.text.parsers.scanner import Reading, Scanner
from tercel.text.parsers.tagged_tool_format import TaggedToolFormat


class Qwen3Coder(TaggedToolFormat):
    name = "qwen3_coder"
    open_tag = "<tool_call>"
    after_open = "\n<function="
    other_opening = "<function="
    after_name = ">\n"
    before_key = "<parameter="
    after_key = ">"
    padding = "\n"
    after_value = "</parameter>"
    after_argument = "\n"
    after_arguments = "</function>"
    before_close = "\n"
    close_tag = "</tool_call>"
    inner_tags = (before_key, after_value, after_arguments)
    forgets_to_close = True
    spellings: ClassVar[Mapping[str, str]] = {"true": "True", "false": "False", "null": "None"}

    def matches(self, template: str) -> bool:
        return all(tag in template for tag in (self.open_tag, self.other_opening, self.before_key))

    def read_opening(self, scanner: Scanner) -> Reading[None]:
        yield from scanner.accept(self.open_tag)
        yield from scanner.accept_words(self.after_open)
