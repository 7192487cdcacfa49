"""Checks OpenAI's messages, from a request or a file, and gives them the one form that chat templates understand.

Whatever a server returned may be sent back, or the conversation would be stuck.
"""

import json
import reprlib
from typing import Any

from tercel.core.errors import RequestError

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_TEMPLATE_ROLES = {"developer": "system", "function": "tool"}


def plain_messages(messages: list[Any], name: str = "messages") -> list[dict[str, Any]]:
    """Give each message a string as `content`, and a role that templates know. Errors call the list `name`."""
    return [_plain_message(message, f"{name}[{index}]") for index, message in enumerate(messages)]


def joined_text(content: Any, name: str, separator: str = "\n") -> str:
    """Return the text of a string, or of a list of text parts. Errors call the content `name`."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{name} must be a string or a list of text parts, not {reprlib.repr(content)}")
    return separator.join(filter(None, (_part_text(part, f"{name}[{index}]") for index, part in enumerate(content))))


def tool_result_text(content: Any) -> str:
    """Return a tool's result as text, from null, a string, any API's list of parts, or other JSON. It never fails.

    A part that is not text becomes a short notice, so that a screenshot does not end the conversation.
    """
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(map(_is_part, content)):
        return "\n".join(filter(None, map(_result_part_text, content)))
    return json.dumps(content, ensure_ascii=False, default=str)


def _plain_message(message: Any, name: str) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise RequestError(f"{name} must be an object with a role, not {reprlib.repr(message)}")
    role = message.get("role")
    if role not in _ROLES:
        raise RequestError(f"{name}.role must be one of {', '.join(_ROLES)}, not {reprlib.repr(role)}")
    if not isinstance(message.get("tool_calls"), list | None):
        raise RequestError(f"{name}.tool_calls must be a list")
    # Templates test whether a field is defined, and would then trip over a null.
    plain = {key: value for key, value in message.items() if value is not None}
    plain["role"] = _TEMPLATE_ROLES.get(role, role)
    if plain["role"] == "tool":
        return plain | {"content": tool_result_text(plain.get("content"))}
    if role == "assistant":
        return plain | {"content": joined_text(plain.get("content", ""), f"{name}.content")}
    if "content" not in plain:
        raise RequestError(f"{name}.content is required")
    return plain | {"content": joined_text(plain["content"], f"{name}.content")}


def _part_text(part: Any, name: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind not in ("text", "refusal"):
            raise RequestError(f"{name}.type must be text, not {reprlib.repr(kind)}")
    raise RequestError(f'{name} must look like {{"type": "text", "text": "..."}}')


def _is_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("type"), str)


def _result_part_text(part: dict[str, Any]) -> str:
    if isinstance(part.get("text"), str):
        return str(part["text"])
    return f"[A part of type {reprlib.repr(part['type'])} was left out, because this model reads only text.]"
