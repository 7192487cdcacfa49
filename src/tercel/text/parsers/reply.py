"""Splits a streamed reply into reasoning, content and tool calls."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal

from tercel.text.parsers.scanner import Reading, Scanner
from tercel.text.parsers.tool_formats import ToolFormat

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
_LLAMA_CALL_TAG = "<|python_tag|>"

Thinking = Literal["never", "if tagged", "already"]


@dataclass(slots=True)
class ToolCall:
    """A call, or the next part of one. Only its first part has the name."""

    index: int
    name: str | None
    arguments: str = ""  # JSON text, as the model wrote it


@dataclass(slots=True)
class Parsed:
    """What some text added to a reply. `extend` joins such parts into the whole."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def extend(self, later: "Parsed") -> None:
        self.content += later.content
        self.reasoning += later.reasoning
        for call in later.tool_calls:
            if call.name is None and self.tool_calls:
                self.tool_calls[-1].arguments += call.arguments
            else:
                self.tool_calls.append(ToolCall(call.index, call.name, call.arguments))


class ReplyParser:
    """The joined result is the same however the text is cut.

    Whitespace next to a tag is dropped. Text that looks like a call, but names no offered tool, stays content.
    """

    def __init__(
        self, thinking: Thinking, tool_format: ToolFormat | None, tool_names: Collection[str], parallel: bool = True
    ) -> None:
        self.calls = 0  # how many have begun
        self._tool_names = tool_names
        self._parallel = parallel
        self._scanner = Scanner()
        self._new = Parsed()
        self._reading = self._reply(thinking, tool_format)

    def push(self, text: str) -> Parsed:
        self._scanner.feed(text)
        next(self._reading, None)
        new = self._new
        self._new = Parsed()
        return new

    def finish(self) -> Parsed:
        """Release what was held back."""
        self._scanner.ended = True
        return self.push("")

    def _reply(self, thinking: Thinking, tools: ToolFormat | None) -> Reading[None]:
        scanner = self._scanner
        space = ""
        if thinking != "never":
            space = yield from scanner.space()
            if (yield from scanner.accept(THINK_OPEN)) or thinking == "already":
                yield from scanner.space()
                yield from self._text_until(THINK_CLOSE, "", self._add_reasoning)
                yield from scanner.space()
                space = ""
        if tools is not None and tools.open_tag:
            while (before := (yield from self._text_until(tools.open_tag, space, self._add_content))) is not None:
                yield from self._block(before + tools.open_tag, tools.close_tag)
                space = ""
            return
        if tools is not None:
            space += yield from scanner.space()
            yield from scanner.accept(_LLAMA_CALL_TAG)
            yield from self._block(space, "")
            space = ""
        self._add_content(space)
        while character := (yield from scanner.take()):
            self._add_content(character)

    def _text_until(self, tag: str, space: str, emit: Callable[[str], None]) -> Reading[str | None]:
        """Emit `space` and the text up to the tag. Return the whitespace before the tag, or None if none comes."""
        while True:
            space += yield from self._scanner.space()
            if (yield from self._scanner.accept(tag)):
                return space
            character = yield from self._scanner.take()
            emit(space + character)
            if not character:
                return None
            space = ""

    def _block(self, opening: str, close_tag: str) -> Reading[None]:
        """One call, or a list of calls. Models mix these forms up, so every format reads both."""
        scanner = self._scanner
        unused = scanner.record = [opening]  # content, unless it leads to a call
        calls_before = self.calls
        yield from scanner.space(also="[")
        while (yield from scanner.accept("{")):
            if not (yield from self._call()):
                break
            unused.clear()
            yield from scanner.space(also=",;")
        else:
            yield from scanner.space(also="]")
            closed = bool(close_tag) and (yield from scanner.accept(close_tag))
            if closed or self.calls > calls_before:
                yield from scanner.space()
                unused.clear()
        scanner.record = None
        self._add_content("".join(unused))

    def _call(self) -> Reading[bool]:
        """The members of one object, in any order. Arguments stream once the name is known."""
        scanner = self._scanner
        named = False
        has_arguments = False
        early: list[str] = []
        while (key := (yield from self._key())) is not None:
            if key == "name" and not named:
                name = yield from self._string()
                if name not in self._tool_names:
                    return False
                named = True
                self.calls += 1
                self._add_call(name, "".join(early))
            elif key in ("arguments", "parameters") and not has_arguments:
                has_arguments = True
                emit = self._add_arguments if named else early.append
                if (yield from scanner.peek()) == "{":
                    yield from scanner.json_value(emit)
                else:  # null, or JSON inside a string
                    emit((yield from self._string()) or "{}")
            else:
                yield from scanner.json_value(lambda _: None)
        if named and not has_arguments:
            self._add_arguments("{}")
        yield from scanner.accept("}")
        return named

    def _key(self) -> Reading[str | None]:
        yield from self._scanner.space(also=",")
        if (yield from self._scanner.peek()) != '"':
            return None
        key = yield from self._string()
        yield from self._scanner.space(also=":")
        return key

    def _string(self) -> Reading[str | None]:
        """Read a value, and return it if it is a string."""
        parts: list[str] = []
        yield from self._scanner.json_value(parts.append)
        try:
            return json.loads("".join(parts)).encode().decode() if parts[:1] == ['"'] else None
        except ValueError:  # a lone surrogate too, which no response could carry
            return None

    def _add_content(self, text: str) -> None:
        self._new.content += text

    def _add_reasoning(self, text: str) -> None:
        self._new.reasoning += text

    def _add_arguments(self, text: str) -> None:
        self._add_call(None, text)

    def _add_call(self, name: str | None, arguments: str) -> None:
        if self._parallel or self.calls == 1:
            self._new.extend(Parsed(tool_calls=[ToolCall(self.calls - 1, name, arguments)]))
