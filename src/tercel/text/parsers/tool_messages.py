"""Gives earlier calls and their results the shape that a chat template takes, or writes them as plain messages."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from itertools import groupby

from tercel.core.errors import RequestError
from tercel.text.messages import Message
from tercel.text.parsers.broken_json import arguments_object
from tercel.text.parsers.tool_format import ToolFormat
from tercel.text.parsers.tools import JsonObject

_MAX_NAME = 256  # characters of an earlier call's name, which some templates repeat for each result


def with_decoded_calls(message: Message) -> Message:
    """Turn each call's arguments from OpenAI's JSON text into the object that templates expect."""
    if not message.get("tool_calls"):
        return _without_calls(message)
    return {**message, "tool_calls": list(map(_decoded, message["tool_calls"]))}


def with_short_ids(message: Message) -> Message:
    """Replace the id of each call, or of a result, with nine letters and digits derived from that id alone."""
    if "tool_calls" in message:
        return {**message, "tool_calls": [{**call, "id": _short(call.get("id"))} for call in message["tool_calls"]]}
    return {**message, "tool_call_id": _short(message.get("tool_call_id"))} if _is_result(message) else message


def with_paired_results(messages: Sequence[Message], one_call_per_message: bool) -> Iterator[Message]:
    """Put results in the order of their calls, since most templates show no ids. Split the calls up if asked."""
    turns: list[tuple[Message, list[Message]]] = []  # each message, and the results that follow its calls
    for message in messages:
        if _is_result(message) and turns and "tool_calls" in turns[-1][0]:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    for message, results in turns:
        pairs = _paired(message.get("tool_calls", []), results)
        if not (pairs and one_call_per_message):
            yield message
            yield from (result for _, own in pairs for result in own)
            continue
        for call, own in pairs:
            yield {**message, "tool_calls": [call]}
            yield from own
            message = {"role": "assistant", "content": ""}


def with_text_as_reasoning(message: Message) -> Message:
    """Move the text beside a message's calls to the end of its reasoning."""
    if "tool_calls" not in message or not message["content"]:
        return message
    reasoning = "\n\n".join(str(text) for text in (message.get("reasoning_content"), message["content"]) if text)
    return {**message, "content": "", "reasoning_content": reasoning}


def with_written_calls(message: Message, tool_format: ToolFormat | None, keep_other_keys: bool) -> Message:
    """Move a message's decoded calls to the end of its content. With no known format, they become a JSON list.

    Without `keep_other_keys`, a message that had calls is left with only its role and content.
    """
    if "tool_calls" not in message:
        return message
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    if tool_format is None:
        text = json.dumps([{"name": name, "arguments": arguments} for name, arguments in calls], ensure_ascii=False)
    else:
        text = tool_format.write(calls)
    kept = _without_calls(message) if keep_other_keys else {}
    return kept | {"role": "assistant", "content": f"{message['content']}\n{text}".lstrip()}


def with_marked_result(message: Message, tool_format: ToolFormat) -> Message:
    """Put a result between the format's tags, unless the client has already done so."""
    before, after = tool_format.result_tags
    if not _is_result(message) or message["content"].startswith(before.strip()):
        return message
    return {**message, "content": before + message["content"] + after}


def with_written_results(messages: Sequence[Message], only_lone: bool) -> Iterator[Message]:
    """Turn each run of tool results into one user's message. With `only_lone`, just the runs that follow no call."""
    follows_call = False
    for are_results, group in groupby(messages, _is_result):
        run = list(group)
        if are_results and not (only_lone and follows_call):
            # Plain words, because a model that never learned a form for results echoes any tags or `tool` role.
            results = "".join(f"The function returned: {message['content']}\n" for message in run)
            yield {"role": "user", "content": results + "Now answer in plain words."}
        else:
            yield from run
        follows_call = "tool_calls" in run[-1]


def with_written_tools(
    messages: Sequence[Message], tools: Sequence[JsonObject], tool_format: ToolFormat
) -> list[Message]:
    """Add the tools, and the format's instructions for calling them, to the system message."""
    system = tool_format.instructions.replace("TOOLS", json.dumps(tools, ensure_ascii=False), 1)
    if messages and messages[0].get("role") == "system":
        if messages[0].get("content"):
            system = f"{messages[0]['content']}\n\n{system}"
        messages = messages[1:]
    return [{"role": "system", "content": system}, *messages]


def _decoded(call: object) -> Message:
    match call:
        case dict({"function": dict({"name": str(name)}) as function}):
            decoded = {"name": name[:_MAX_NAME], "arguments": arguments_object(function.get("arguments"))}
            return {**call, "type": "function", "function": decoded}
    raise RequestError('an earlier tool call must look like {"type": "function", "function": {"name": ...}}')


def _paired(calls: Sequence[Message], results: Sequence[Message]) -> list[tuple[Message, list[Message]]]:
    """Give each call its results: by id, and otherwise in order. What is left over goes to the last call."""
    places = {str(call.get("id")): index for index, call in enumerate(calls)}
    has_ids = len(places) == len(calls)
    pairs: list[tuple[Message, list[Message]]] = [(call, []) for call in calls]
    for index, result in enumerate(results):
        in_order = min(index, len(calls) - 1)
        pairs[places.get(str(result.get("tool_call_id")), in_order) if has_ids else in_order][1].append(result)
    return pairs


def _short(call_id: object) -> str:
    if isinstance(call_id, str) and len(call_id) == 9 and call_id.isascii() and call_id.isalnum():
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]


def _is_result(message: Message) -> bool:
    return message.get("role") == "tool"


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}
