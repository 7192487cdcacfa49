"""Checks OpenAI's messages, from a request or a file, and gives them the one form that chat templates understand."""

import reprlib
from typing import Any

from tercel.core.errors import RequestError

_ROLES = ("system", "developer", "user", "assistant", "tool")


def plain_messages(messages: list[Any], name: str = "messages") -> list[dict[str, Any]]:
    """Give each message a string as `content`, and a role that templates know. Errors call the list `name`."""
    return [_plain_message(message, f"{name}[{index}]") for index, message in enumerate(messages)]


def joined_text(content: Any, name: str) -> str:
    """Return the text of a string, or of a list of text parts. Errors call the content `name`."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{name} must be a string or a list of text parts, not {reprlib.repr(content)}")
    return "".join(_part_text(part, f"{name}[{index}]") for index, part in enumerate(content))


def _plain_message(message: Any, name: str) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise RequestError(f"{name} must be an object with a role, not {reprlib.repr(message)}")
    role = message.get("role")
    content = message.get("content")
    if role not in _ROLES:
        raise RequestError(f"{name}.role must be one of {', '.join(_ROLES)}, not {reprlib.repr(role)}")
    if content is None and role != "assistant":
        raise RequestError(f"{name}.content is required")
    if not isinstance(message.get("tool_calls"), list | None):
        raise RequestError(f"{name}.tool_calls must be a list")
    text = "" if content is None else joined_text(content, f"{name}.content")
    return message | {"role": "system" if role == "developer" else role, "content": text}


def _part_text(part: Any, name: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind not in ("text", "refusal"):
            raise RequestError(f"{name}.type must be text, not {reprlib.repr(kind)}")
    raise RequestError(f'{name} must look like {{"type": "text", "text": "..."}}')
