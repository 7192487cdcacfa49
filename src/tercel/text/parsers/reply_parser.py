"""Splits a streamed reply into reasoning, content and tool calls."""

from collections.abc import Collection

from tercel.text.parsers.reasoning_format import ReasoningFormat, ReasoningStart
from tercel.text.parsers.reply import Parsed, ReplyBuilder
from tercel.text.parsers.scanner import Reading, Scanner
from tercel.text.parsers.tool_format import ToolFormat
from tercel.text.parsers.tools import Functions


class ReplyParser:
    """Parses one reply as its pieces come. The joined result is the same however the text is cut.

    Whitespace next to a tag is dropped. A call of a function that was not offered is still a call, which the client can
    answer with an error. A piece that is in `skipped` is dropped: those are the special tokens that are not tags.
    """

    def __init__(
        self,
        reasoning_format: ReasoningFormat | None,
        reasoning_start: ReasoningStart,
        tool_format: ToolFormat | None,
        functions: Functions,
        parallel: bool = True,
        skipped: Collection[str] = (),
        enforced: Collection[str] = (),
    ) -> None:
        self._scanner = Scanner()
        self._reply = ReplyBuilder(functions, parallel, enforced)
        self._skipped = skipped
        self._reading = self._read(reasoning_format, reasoning_start, tool_format)

    def push(self, text: str) -> Parsed:
        """Read the next piece, and return what it added. Text that may be the start of a tag is held back."""
        self._scanner.feed("" if text in self._skipped else text)
        next(self._reading, None)
        return self._reply.take_new()

    def finish(self, cut_off: bool = False) -> Parsed:
        """Release what was held back. If a limit `cut_off` the reply, half a tag or half a name is dropped."""
        self._scanner.ended = True
        self._scanner.cut_off = cut_off
        return self.push("")

    def _read(
        self, reasoning_format: ReasoningFormat | None, start: ReasoningStart, tool_format: ToolFormat | None
    ) -> Reading[None]:
        if reasoning_format is not None and start != "never":
            call_tag = tool_format.open_tag if tool_format else ""
            yield from reasoning_format.read(self._scanner, self._reply, start, call_tag)
        if tool_format is not None:
            yield from tool_format.read(self._scanner, self._reply)
        else:
            yield from self._scanner.rest(self._reply.add_content)
