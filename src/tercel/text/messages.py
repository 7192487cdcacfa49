"""Checks OpenAI's messages, from a request or a file, and gives them the one form that chat templates understand.

Any reply that a server may have returned is accepted in a history, since refusing it would end the conversation.
"""

import json
import reprlib
from typing import Any, TypeAlias

from tercel.core.errors import RequestError

Message: TypeAlias = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # as keys of a message, and as types of its parts
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_TEMPLATE_ROLES = {"developer": "system", "function": "tool"}
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")


def plain_messages(messages: list[Any], name: str = "messages") -> list[Message]:
    """Give each message a string as `content`, and a role that templates know. Errors call the list `name`."""
    plain = [_plain_message(message, f"{name}[{index}]") for index, message in enumerate(messages)]
    for index, message in enumerate(plain):
        if "function_call" in message:
            _convert_function_call(message, plain[index + 1 : index + 2], f"call{index:05}")
    return plain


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
        return "\n".join(filter(None, map(_text_or_notice, content)))
    return json.dumps(content, ensure_ascii=False, default=str)


def _plain_message(message: Any, name: str) -> Message:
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
        return _plain_reply(plain, name)
    if "content" not in plain:
        raise RequestError(f"{name}.content is required")
    return plain | {"content": joined_text(plain["content"], f"{name}.content")}


def _plain_reply(message: Message, name: str) -> Message:
    """Put an earlier reply's text in `content` and its reasoning in `reasoning_content`, wherever a server put them."""
    content = message.get("content", message.get("refusal", ""))
    thoughts = [message.pop(key) for key in REASONING_KEYS if key in message]
    if isinstance(content, list) and all(map(_is_part, content)):
        parts = [part for part in content if part["type"] in REASONING_KEYS]
        thoughts += ["\n".join(tool_result_text(part.get(part["type"], part.get("text"))) for part in parts)]
        shown = [part for part in content if part["type"] not in (*REASONING_KEYS, "redacted_thinking")]
        content = tool_result_text(shown)
    texts = [thought for thought in thoughts if isinstance(thought, str) and thought]
    if texts:
        message["reasoning_content"] = texts[0]
    return message | {"content": joined_text(content, f"{name}.content")}


def _convert_function_call(message: Message, following: list[Message], call_id: str) -> None:
    """Turn a call in OpenAI's older form into a tool call, and give its result the same id."""
    function = message.pop("function_call")
    if function and not message.get("tool_calls"):
        message["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
        for result in following:
            if result["role"] == "tool":
                result.setdefault("tool_call_id", call_id)


def _part_text(part: Any, name: str) -> str:
    if _is_part(part) and part["type"] not in _TEXT_TYPES:
        raise RequestError(f"{name}.type must be text, not {reprlib.repr(part['type'])}")
    if not _is_part(part) or (text := _text_in(part)) is None:
        raise RequestError(f'{name} must look like {{"type": "text", "text": "..."}}')
    return text


def _text_or_notice(part: dict[str, Any]) -> str:
    notice = f"[A part of type {reprlib.repr(part['type'])} was left out, because this model reads only text.]"
    text = _text_in(part)
    if text is None:
        return "" if part["type"] in _TEXT_TYPES else notice
    return text


def _is_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("type"), str)


def _text_in(part: dict[str, Any]) -> str | None:
    text = part.get("refusal" if part["type"] == "refusal" else "text")
    return text if isinstance(text, str) else None
