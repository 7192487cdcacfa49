"""Splits a streamed reply into reasoning, content and tool calls."""

from tercel.text.parsers.reasoning_format import ReasoningFormat, ReasoningStart
from tercel.text.parsers.reply import Parsed, ReplyBuilder
from tercel.text.parsers.scanner import Reading, Scanner
from tercel.text.parsers.tool_format import ToolFormat
from tercel.text.parsers.tools import Functions


class ReplyParser:
    """Parses one reply as its pieces come. The joined result is the same however the text is cut.

    Whitespace next to a tag is dropped. Text that looks like a call, but names no offered function, stays content.
    """

    def __init__(
        self,
        reasoning_format: ReasoningFormat | None,
        reasoning_start: ReasoningStart,
        tool_format: ToolFormat | None,
        functions: Functions,
        parallel: bool = True,
    ) -> None:
        self._scanner = Scanner()
        self._reply = ReplyBuilder(functions, parallel)
        self._reading = self._read(reasoning_format, reasoning_start, tool_format)

    def push(self, text: str) -> Parsed:
        """Read the next piece, and return what it added. Text that may be the start of a tag is held back."""
        self._scanner.feed(text)
        next(self._reading, None)
        return self._reply.take_new()

    def finish(self) -> Parsed:
        """Release what was held back."""
        self._scanner.ended = True
        return self.push("")

    def _read(
        self, reasoning_format: ReasoningFormat | None, start: ReasoningStart, tool_format: ToolFormat | None
    ) -> Reading[None]:
        if reasoning_format is not None:
            yield from reasoning_format.read(self._scanner, self._reply, start)
        if tool_format is not None:
            yield from tool_format.read(self._scanner, self._reply)
        else:
            yield from self._scanner.rest(self._reply.add_content)
