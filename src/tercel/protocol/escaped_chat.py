"""Escapes control tokens in the untrusted parts of a chat: the text of users, tools and documents.

System messages come from the operator and assistant messages from the model, so both keep their control tokens.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from tercel.protocol.fields import Object
from tercel.protocol.request import Chat

Escape: TypeAlias = Callable[[Any], Any]

_KEPT = ("role", "tool_call_id")  # never escaped: a result's id must still equal the id of its tool call


def escaped_chat(chat: Chat, escape: Escape, result_tags: tuple[str, str]) -> Chat:
    """Escape the messages and documents, except for `result_tags` that the client put around a tool's result."""
    messages = [_escaped_message(message, escape, result_tags) for message in chat.messages]
    return replace(chat, messages=messages, template_options=_with_escaped(chat.template_options, "documents", escape))


def _escaped_message(message: Object, escape: Escape, result_tags: tuple[str, str]) -> Object:
    match message:
        case {"role": "assistant", "tool_calls": list(calls)}:
            return message | {"tool_calls": [_with_escaped_name(call, escape) for call in calls]}
        case {"role": "system" | "developer" | "assistant"}:
            return message
        case {"role": "tool", "content": str(content)}:
            return _escaped_fields(message | {"content": ""}, escape) | {
                "content": _escaped_result(content, escape, *result_tags)
            }
    return _escaped_fields(message, escape)


def _escaped_fields(message: Object, escape: Escape) -> Object:
    return {key: value if key in _KEPT else escape(value) for key, value in message.items()}


def _escaped_result(content: str, escape: Escape, before: str, after: str) -> str:
    if not before or not content.startswith(before):
        return str(escape(content))
    end = content.rindex(after) if content.rstrip().endswith(after) else len(content)
    return f"{before}{escape(content[len(before) : end])}{content[end:]}"


def _with_escaped_name(call: Any, escape: Escape) -> Any:
    """Escape a tool call's name. The model only copied it from the tool's definition, which is escaped too."""
    match call:
        case {"function": dict(function)}:
            return call | {"function": _with_escaped(function, "name", escape)}
    return call


def _with_escaped(values: Object, key: str, escape: Escape) -> Object:
    return values | {key: escape(values[key])} if key in values else values
