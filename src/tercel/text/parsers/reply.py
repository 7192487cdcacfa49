"""The parts of a chat reply: reasoning, content and tool calls."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field

from tercel.text.parsers.tools import Functions


@dataclass(slots=True)
class ToolCall:
    """A call, or the next part of one. Only a call's first part has the name."""

    index: int
    name: str | None
    arguments: str = ""  # JSON text


@dataclass(slots=True)
class Parsed:
    """A parsed reply, or the part of one that a piece of text added. `extend` joins such parts."""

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


class ReplyBuilder:
    """Collects what the formats read from one reply. Without `parallel`, it drops every call after the first."""

    def __init__(self, functions: Functions, parallel: bool, enforced: Collection[str]) -> None:
        self.functions = functions  # those that may be called; with none, the reply is not searched for calls
        self.enforced = enforced  # those of them whose arguments a grammar has shaped
        self.call_count = 0
        self._parallel = parallel
        self._new = Parsed()

    def add_content(self, text: str) -> None:
        self._new.content += text

    def add_reasoning(self, text: str) -> None:
        self._new.reasoning += text

    def begin_call(self, name: str) -> None:
        self.call_count += 1
        self._add_call_part(name, "")

    def add_arguments(self, text: str) -> None:
        """Add JSON text to the arguments of the latest call."""
        if text:
            self._add_call_part(None, text)

    def add_to_string(self, text: str) -> None:
        """Add raw text to a JSON string that is open in the arguments."""
        self.add_arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def take_new(self) -> Parsed:
        """Return what was added since this method was last called."""
        new = self._new
        self._new = Parsed()
        return new

    def _add_call_part(self, name: str | None, arguments: str) -> None:
        if self._parallel or self.call_count == 1:
            self._new.extend(Parsed(tool_calls=[ToolCall(self.call_count - 1, name, arguments)]))
