"""Reads Anthropic's `system` and `messages`."""

import re
import reprlib
from collections.abc import Iterator
from typing import Literal

from msgspec import field

from tercel.core.errors import RequestError
from tercel.protocol.fields import Object, WireStruct
from tercel.protocol.turn.transcript import Transcript
from tercel.text.messages import tool_result_text

Content = str | list[Object]

# Claude Code starts its system prompt with this line. It may differ in each request, which would defeat the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class Message(WireStruct):
    role: Literal["user", "assistant", "system"]
    content: Content


class Text(WireStruct):
    text: str


class Thinking(WireStruct):
    thinking: str = ""


class ToolUse(WireStruct):
    id: str
    name: str
    input: Object | str = field(default_factory=dict)


class ToolResult(WireStruct):
    tool_use_id: str
    content: object = None
    is_error: bool = False


def read_history(system: Content, messages: list[Message]) -> list[Object]:
    """The conversation as the messages of a `Chat`."""
    transcript = Transcript()
    _add_system(transcript, system, "system")
    for index, message in enumerate(messages):
        add = {"system": _add_system, "user": _add_user, "assistant": _add_assistant}[message.role]
        add(transcript, message.content, f"messages[{index}].content")
    return transcript.messages()


def _add_system(transcript: Transcript, content: Content, path: str) -> None:
    for name, block in _blocks(content, path):
        transcript.add_text("system", _BILLING_LINE.sub("", _text(block, name)))


def _add_user(transcript: Transcript, content: Content, path: str) -> None:
    """Add a user's message. Its tool results go first, since they must directly follow their calls.

    Beside a tool result, an image may be the tool's output, so it becomes a notice there instead of an error.
    """
    results = [(name, block) for name, block in _blocks(content, path) if block.get("type") == "tool_result"]
    for name, block in results:
        result = ToolResult.read(block, name)
        text = _result_text(result.content)
        transcript.add_result(result.tool_use_id, f"Error: {text}" if result.is_error else text)
    for name, block in _blocks(content, path):
        if block.get("type") != "tool_result":
            transcript.add_text("user", _result_text([block]) if results else _text(_as_text(block), name))


def _add_assistant(transcript: Transcript, content: Content, path: str) -> None:
    """Add an assistant's message. Blocks that only another server understands, like redacted thinking, are skipped."""
    for name, block in _blocks(content, path):
        match block.get("type"):
            case "thinking":
                transcript.add_reasoning(Thinking.read(block, name).thinking)
            case "tool_use":
                call = ToolUse.read(block, name)
                transcript.add_call(call.id, call.name, call.input)
            case "text" | None:
                transcript.add_text("assistant", _text(block, name))


def _blocks(content: Content, path: str) -> Iterator[tuple[str, Object]]:
    """Pairs of a block's name, for errors, and the block. A string or an empty list becomes one text block."""
    blocks = [{"type": "text", "text": content or ""}] if isinstance(content, str) or not content else content
    return ((f"{path}[{index}]", block) for index, block in enumerate(blocks))


def _text(block: Object, name: str) -> str:
    if block.get("type") != "text":
        raise RequestError(f"{name}.type must be text, not {reprlib.repr(block.get('type'))}")
    return Text.read(block, name).text


def _result_text(content: object) -> str:
    return tool_result_text(list(map(_as_text, content)) if isinstance(content, list) else content)


def _as_text(block: Object) -> Object:
    """A text block in place of another kind that holds only text. Any other block stays as it is."""
    match block:
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return _with_heading(block, text)
        case {"type": "search_result", "content": parts} | {"type": "document", "source": {"content": parts}}:
            return _with_heading(block, tool_result_text(parts))
        case {"type": "tool_reference", "tool_name": str(name)}:
            return {"type": "text", "text": f"The tool {name} is available."}
    return block


def _with_heading(block: Object, text: str) -> Object:
    """A text block that starts with the title, source and context, so that the model can cite them."""
    heading = [f"{key}: {block[key]}" for key in ("title", "source", "context") if isinstance(block.get(key), str)]
    return {"type": "text", "text": "\n".join([*heading, text])}
