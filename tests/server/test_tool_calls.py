"""Tool calls and reasoning through a server with real weights, at the places where a conversation could get stuck."""

import json

from tests.server.client import chat, only
from tests.support.thinking_model import THOUGHT
from tests.text.chats import tool

NOTE = tool(
    "note", {"type": "object", "properties": {"text": {"const": "Tea was brought to Europe"}}, "required": ["text"]}
)
TOOLS = [tool("now"), NOTE]
QUESTION = [{"role": "user", "content": "What time is it?"}]


def test_a_call_that_a_limit_cuts_leaks_no_tag_and_can_be_sent_back(lookup):
    def ask(messages, **fields):
        return only(chat(lookup, messages, tools=TOOLS, **fields))["message"]

    length = chat(lookup, QUESTION, tools=TOOLS, tool_choice=NOTE)["usage"]["completion_tokens"]
    replies = [ask(QUESTION, tool_choice=NOTE, max_tokens=limit) for limit in (2, 9, length - 10, length - 4)]
    assert [reply["content"] or "" for reply in replies] == [""] * 4
    [cut_off], [whole] = (reply["tool_calls"] for reply in replies[2:])
    assert cut_off["function"]["arguments"].count('"') == 3
    assert json.loads(whole["function"]["arguments"]) == {"text": "Tea was brought to Europe"}
    result = {"role": "tool", "tool_call_id": cut_off["id"], "content": None}
    assert ask([*QUESTION, replies[2], result], tool_choice="none", max_tokens=2)["content"]


def test_the_cache_hits_when_a_call_is_forced(lookup):
    def usage(choice):
        return chat(lookup, QUESTION, tools=TOOLS, tool_choice=choice, max_tokens=1)["usage"]

    first = usage("auto")
    for choice in ("required", NOTE):
        later = usage(choice)
        assert later["prompt_tokens"] == first["prompt_tokens"]
        assert later["prompt_tokens_details"]["cached_tokens"] >= first["prompt_tokens"] - 16


def test_a_stop_string_in_the_reasoning_does_not_end_the_reply(thinking):
    choice = only(chat(thinking, THOUGHT * 8, max_tokens=12, stop=["blue"]))
    assert (choice["message"]["reasoning_content"], choice["matched_stop"]) == ("green blue black", "blue")
