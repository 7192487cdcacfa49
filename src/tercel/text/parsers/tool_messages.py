"""Writes tools, earlier calls and their results as plain messages, for a chat template that would leave them out."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any, TypeAlias

from tercel.core.errors import RequestError
from tercel.text.chat_template import render_source
from tercel.text.parsers.tool_format import ToolFormat
from tercel.text.parsers.tools import JsonObject, function_of

Message: TypeAlias = dict[str, Any]

_QUESTION = "TERCEL_QUESTION"
_ARGUMENT = "TERCEL_ARGUMENT"
_RESULT = "TERCEL_RESULT"


@dataclass(frozen=True, slots=True)
class Omissions:
    """The parts of a tool loop that a chat template leaves out of the prompt."""

    calls: bool
    results: bool


@cache
def find_omissions(template: str) -> Omissions:
    """Render a small tool loop with this template, and see which parts are missing."""
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
    tool = {"type": "function", "function": {"name": "look_up", "description": "Look up.", "parameters": parameters}}
    call = {"id": "call00001", "type": "function", "function": {"name": "look_up", "arguments": {"key": _ARGUMENT}}}
    messages = [
        {"role": "user", "content": _QUESTION},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "name": "look_up", "content": _RESULT},
    ]
    variables = {"messages": messages, "tools": [tool], "add_generation_prompt": True, "bos_token": "", "eos_token": ""}
    try:
        text = render_source(template, variables)
    except RequestError:
        text = ""
    if _QUESTION not in text:  # nothing was learned, so the template gets each request as it is
        return Omissions(calls=False, results=False)
    return Omissions(calls=_ARGUMENT not in text, results=_RESULT not in text)


def with_decoded_calls(message: JsonObject) -> Message:
    """Turn each call's arguments from OpenAI's JSON text into the value that templates expect."""
    if not message.get("tool_calls"):
        return _without_calls(message)
    calls = []
    for call in message["tool_calls"]:
        function = function_of(call, "an earlier tool call")
        arguments = function.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            raise RequestError(f"the arguments of an earlier call of {function['name']!r} are not JSON") from None
        calls.append({**call, "function": {**function, "arguments": arguments}})
    return {**message, "content": message.get("content") or "", "tool_calls": calls}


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


def with_written_results(messages: Sequence[Message]) -> Iterator[Message]:
    """Turn each run of tool results into one user's message."""
    for are_results, run in groupby(messages, lambda message: message.get("role") == "tool"):
        if are_results:
            # Plain words, because a model that never learned a form for results echoes any tags or `tool` role.
            results = "".join(f"The function returned: {message.get('content') or ''}\n" for message in run)
            yield {"role": "user", "content": results + "Now answer in plain words."}
        else:
            yield from run


def with_written_tools(
    messages: Sequence[Message], tools: Sequence[JsonObject], tool_format: ToolFormat
) -> list[Message]:
    """Add the tools, and the format's instructions for calling them, to the system message."""
    system = tool_format.instructions.replace("TOOLS", json.dumps(tools, ensure_ascii=False))
    if messages and messages[0].get("role") == "system":
        if messages[0].get("content"):
            system = f"{messages[0]['content']}\n\n{system}"
        messages = messages[1:]
    return [{"role": "system", "content": system}, *messages]


def _without_calls(message: JsonObject) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}
