"""Fits a conversation to what its chat template can take.

How a message is changed depends only on its neighbours, and no message moves to the front. So each turn's prompt is a
prefix of the next turn's, and the prefix cache hits.
"""

from collections.abc import Sequence
from itertools import groupby

from tercel.text.messages import REASONING_KEYS, Message
from tercel.text.parsers import tool_messages
from tercel.text.parsers.template_probes import TemplateLimits
from tercel.text.parsers.tool_format import ToolFormat
from tercel.text.parsers.tools import JsonObject, Tools

_NO_TEXT = " "  # the content of a filler turn, since some templates refuse an empty message


def fit_history(
    messages: Sequence[JsonObject], tools: Tools, limits: TemplateLimits, tool_format: ToolFormat | None
) -> list[Message]:
    chat = _fit_tool_loops(
        [tool_messages.with_decoded_calls(_plain(message)) for message in messages], limits, tool_format
    )
    if limits.omits_later_system:
        chat = _with_later_systems_folded(chat)
    if tools and tool_format and limits.omits_tools:
        chat = tool_messages.with_written_tools(chat, tools, tool_format)
    if limits.omits_first_system:
        chat = _with_system_folded(chat, into_last=False)
    if limits.roles_alternate:
        chat = _alternating(chat)
    if limits.system_only_before_user and chat and chat[-1]["role"] != "user":
        chat = _with_system_folded(chat, into_last=True)
    if limits.reasoning_in_content:  # a last message stays text, because it may be continued
        chat = [*map(_with_thinking_part, chat[:-1]), *chat[-1:]]
    return chat


def _plain(message: JsonObject) -> Message:
    """Give a message content, a role that templates know, and its reasoning under one name."""
    plain = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
        plain["reasoning_content"] = reasoning
    role = "system" if message.get("role") == "developer" else message.get("role")
    return plain | {"role": role, "content": message.get("content") or ""}


def _fit_tool_loops(chat: list[Message], limits: TemplateLimits, tool_format: ToolFormat | None) -> list[Message]:
    chat = list(tool_messages.with_paired_results(chat, limits.one_call_per_message))
    if limits.omits_results or limits.omits_lone_results:
        chat = list(tool_messages.with_written_results(chat, only_lone=not limits.omits_results))
    if limits.unmarked_results and tool_format:
        chat = [tool_messages.with_marked_result(message, tool_format) for message in chat]
    if limits.omits_calls:
        keep_other_keys = not limits.omits_tools  # keeps these prompts the same as in release 0.1.0
        chat = [tool_messages.with_written_calls(message, tool_format, keep_other_keys) for message in chat]
    if limits.no_text_beside_calls:
        chat = list(map(tool_messages.with_text_as_reasoning, chat))
    elif limits.text_after_results:
        # Text that the template puts after the results would end the model's current turn, so it becomes reasoning.
        # Earlier turns keep their text, because the template drops their reasoning.
        start = max((index for index, message in enumerate(chat) if message["role"] == "user"), default=0)
        chat[start:] = map(tool_messages.with_text_as_reasoning, chat[start:])
    return list(map(tool_messages.with_short_ids, chat)) if limits.short_call_ids else chat


def _with_later_systems_folded(chat: Sequence[Message]) -> list[Message]:
    """Join each later system message to the message before it, or after an assistant's, to the next user's message."""
    runs: list[list[Message]] = []
    for message in chat:
        first_role = runs[-1][0]["role"] if runs else None
        starts_users_turn = message["role"] == "user" and first_role == "system" and len(runs) > 1
        if (message["role"] == "system" and first_role not in (None, "assistant")) or starts_users_turn:
            runs[-1].append(message)
        else:
            runs.append([message])
    folded = list(map(_joined, runs))
    return folded[:1] + [
        message | {"role": "user"} if message["role"] == "system" else message for message in folded[1:]
    ]


def _with_system_folded(chat: list[Message], into_last: bool) -> list[Message]:
    """Put the first system message at the start of the user's first or last message."""
    if not chat or chat[0]["role"] != "system":
        return chat
    system, *rest = chat
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if not users:
        return [system | {"role": "user"}, *rest]
    index = users[-1 if into_last else 0]
    rest[index] = _joined([system | {"role": "user"}, rest[index]])
    return rest


def _alternating(chat: Sequence[Message]) -> list[Message]:
    """Join neighbours of one role, and fill in the turns that are missing. Calls and results are not turns."""
    result: list[Message] = []
    expected = "user"
    for role, group in groupby(chat, lambda message: message["role"]):
        if role not in ("user", "assistant"):
            result += group
            continue
        message = _joined(list(group))
        if role != expected:
            result.append({"role": expected, "content": _NO_TEXT})
        has_calls = "tool_calls" in message
        is_empty_answer = role == "assistant" and not (has_calls or message["content"] or message is chat[-1])
        result.append(message | {"content": _NO_TEXT} if is_empty_answer else message)
        expected = "assistant" if role == "user" or has_calls else "user"
    return result


def _joined(messages: Sequence[Message]) -> Message:
    """Make one message, with the first one's role."""
    if len(messages) == 1:
        return messages[0]
    joined = messages[0] | {"content": "\n\n".join(message["content"] for message in messages if message["content"])}
    calls = [call for message in messages for call in message.get("tool_calls", [])]
    return joined | {"tool_calls": calls} if calls else joined


def _with_thinking_part(message: Message) -> Message:
    if "reasoning_content" not in message or message["role"] != "assistant":
        return message
    parts = [
        {"type": "thinking", "thinking": message["reasoning_content"]},
        {"type": "text", "text": message["content"]},
    ]
    return message | {"content": parts}
