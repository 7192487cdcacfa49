"""Finds out what a chat template can take, by rendering small conversations with it."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from tercel.core.errors import RequestError
from tercel.text.chat_template import render_source

# Each text is unique, so a prompt shows which ones the template kept, and in which order.
_SYSTEM = {"role": "system", "content": "TERCEL_SYSTEM"}
_REMINDER = {"role": "system", "content": "TERCEL_REMINDER"}
_QUESTION = {"role": "user", "content": "TERCEL_QUESTION"}
_FOLLOW_UP = {"role": "user", "content": "TERCEL_FOLLOW_UP"}
_ANSWER = {"role": "assistant", "content": "TERCEL_ANSWER"}
_THOUGHT = "TERCEL_THOUGHT"
_ARGUMENT = "TERCEL_ARGUMENT"
_RESULT = "TERCEL_RESULT"
_DESCRIPTION = "TERCEL_DESCRIPTION"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "look_up", "description": _DESCRIPTION, "parameters": _PARAMETERS}}


@dataclass(frozen=True, slots=True)
class TemplateLimits:
    """What a template refuses, leaves out or puts in the wrong place. With no limits, it gets messages as they are."""

    omits_tools: bool = False
    omits_calls: bool = False
    omits_results: bool = False
    omits_lone_results: bool = False  # results that follow no call
    unmarked_results: bool = False  # it shows a result exactly as it shows a user's message
    one_call_per_message: bool = False
    short_call_ids: bool = False  # it takes only ids of nine letters or digits
    no_text_beside_calls: bool = False  # it refuses a message that has text, reasoning and calls together
    text_after_results: bool = False  # it moves the text of a message with calls to after their results
    reasoning_in_content: bool = False  # it reads reasoning only as a part of type `thinking`
    omits_first_system: bool = False
    system_only_before_user: bool = False  # it drops the system message unless a user's message is the last
    omits_later_system: bool = False
    roles_alternate: bool = False


@cache
def find_limits(source: str) -> TemplateLimits:
    probe = _Probe(source)
    if not probe.keeps(_QUESTION):  # nothing can be learned from this template
        return TemplateLimits()
    omits_tools = probe.render(_QUESTION, tools=True) is not None and not probe.shows([_DESCRIPTION], _QUESTION)
    call, result = _tool_loop("call00001")
    # A template that never shows tools may still print calls and any role, but not as its model learned them.
    omits_calls = omits_tools or not probe.shows([_ARGUMENT], _QUESTION, call, result)
    knows_results = not omits_tools or re.search(r"""['"]tool['"]""", source) is not None
    before_result = _ANSWER if omits_calls else call
    thought = _ANSWER | {"reasoning_content": _THOUGHT, "thinking": _THOUGHT, "reasoning": _THOUGHT}
    parts = _ANSWER | {"content": [{"type": "thinking", "thinking": _THOUGHT}]}
    wordy_call = call | thought
    return TemplateLimits(
        omits_tools=omits_tools,
        omits_calls=omits_calls,
        omits_results=not (knows_results and probe.shows([_RESULT], _QUESTION, before_result, result)),
        omits_lone_results=not probe.shows([_RESULT], _QUESTION, _ANSWER, result),
        unmarked_results=omits_calls and _shows_result_as_users_words(probe, result),
        one_call_per_message=not omits_calls and not _shows_two_calls(probe),
        short_call_ids=not omits_calls and probe.render(_QUESTION, *_tool_loop("call_" + "0" * 24), tools=True) is None,
        no_text_beside_calls=not omits_calls and probe.render(_QUESTION, wordy_call, result, tools=True) is None,
        text_after_results=probe.shows([_RESULT, _ANSWER["content"]], _QUESTION, wordy_call, result),
        reasoning_in_content=not probe.shows([_THOUGHT], _QUESTION, thought) and _shows_thinking_part(probe, parts),
        omits_first_system=not probe.keeps(_SYSTEM, _QUESTION),
        system_only_before_user=not probe.keeps(_SYSTEM, _QUESTION, _ANSWER),
        omits_later_system=not probe.keeps(_SYSTEM, _QUESTION, _ANSWER, _REMINDER, _FOLLOW_UP),
        roles_alternate=probe.render(_QUESTION, _FOLLOW_UP) is None,
    )


@dataclass(frozen=True, slots=True)
class _Probe:
    source: str

    def render(self, *messages: dict[str, Any], tools: bool = False) -> str | None:
        """Return the prompt, or None if the template refuses the messages."""
        variables = {"messages": list(messages), "tools": [_TOOL] if tools else None, "documents": None}
        try:
            return render_source(
                self.source, variables | {"add_generation_prompt": True, "bos_token": "", "eos_token": ""}
            )
        except RequestError:
            return None

    def shows(self, texts: list[str], *messages: dict[str, Any], tools: bool = True) -> bool:
        """Tell whether the prompt has these texts, in this order."""
        return re.search(".*".join(texts), self.render(*messages, tools=tools) or "", re.DOTALL) is not None

    def keeps(self, *messages: dict[str, Any]) -> bool:
        return self.shows([message["content"] for message in messages], *messages, tools=False)


def _tool_loop(call_id: str) -> tuple[dict[str, Any], dict[str, Any]]:
    call = {"id": call_id, "type": "function", "function": {"name": "look_up", "arguments": {"key": _ARGUMENT}}}
    result = {"role": "tool", "tool_call_id": call_id, "name": "look_up", "content": _RESULT}
    return {"role": "assistant", "content": "", "tool_calls": [call]}, result


def _shows_two_calls(probe: _Probe) -> bool:
    first, first_result = _tool_loop("call00001")
    second, second_result = _tool_loop("call00002")
    both = first | {"tool_calls": first["tool_calls"] + second["tool_calls"]}
    return probe.shows([_ARGUMENT, _ARGUMENT], _QUESTION, both, first_result, second_result)


def _shows_result_as_users_words(probe: _Probe, result: dict[str, Any]) -> bool:
    as_tool, as_user, as_assistant = (
        probe.render(_QUESTION, _ANSWER, result | {"role": role}) for role in ("tool", "user", "assistant")
    )
    return as_tool == as_user != as_assistant


def _shows_thinking_part(probe: _Probe, message: dict[str, Any]) -> bool:
    """Tell whether the template renders a part of type `thinking`. Printing the raw list of parts does not count."""
    prompt = probe.render(_QUESTION, message) or ""
    return _THOUGHT in prompt and re.search(r"""['"]thinking['"]""", prompt) is None
