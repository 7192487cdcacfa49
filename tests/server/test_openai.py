"""The OpenAI routes, through the `openai` client and its typed models."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.client import CHAT, LOOP, REPEAT, accepted, chat, complete, joined, only, post, streamed
from tests.support.server import SMALL_MODEL
from tests.support.thinking_model import THOUGHT

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    large: bool


def test_the_client_streams_what_it_gets_whole(lookup):
    client = lookup.openai()
    ask = {"model": "any", "messages": QUESTION, "temperature": 0}
    whole = client.chat.completions.create(**ask)
    with client.chat.completions.stream(**ask, stream_options={"include_usage": True}) as stream:
        rebuilt = stream.get_final_completion()
    assert "Paris" in whole.choices[0].message.content
    assert rebuilt.choices[0].message.content == whole.choices[0].message.content
    assert rebuilt.usage.total_tokens == whole.usage.total_tokens
    assert client.models.retrieve(SMALL_MODEL) == client.models.list().data[0]
    with pytest.raises(openai.BadRequestError, match="temperature"):
        client.chat.completions.create(**ask | {"temperature": -1})


def test_replies_fit_the_clients_types(lookup):
    fields = {"max_tokens": 6, "logprobs": True, "top_logprobs": 20, "n": 2}
    ChatCompletion.model_validate(chat(lookup, **fields), strict=True)
    Completion.model_validate(complete(lookup, logprobs=2), strict=True)
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = chat(lookup, stream=True, stream_options=options, **fields)
    counts = [ChatCompletionChunk.model_validate(chunk, strict=True).usage.completion_tokens for chunk in chunks]
    assert (counts, counts[-1]) == (sorted(counts), 12)
    assert sorted(choice["index"] for choice in streamed(chunks) if "role" in choice["delta"]) == [0, 1]


def test_the_client_parses_structured_output_and_strict_tools(lookup):
    ask = {"model": "any", "messages": QUESTION, "temperature": 0, "max_completion_tokens": 64}
    parse = lookup.openai().chat.completions.parse
    assert parse(**ask, response_format=Capital).choices[0].message.parsed.city == "Paris"
    named = {"type": "function", "function": {"name": "Capital"}}
    (call,) = (
        parse(**ask, tools=[openai.pydantic_function_tool(Capital)], tool_choice=named).choices[0].message.tool_calls
    )
    assert isinstance(call.function.parsed_arguments, Capital)


def test_strict_tools_and_a_response_format_go_together(lookup):
    ask = {"model": "any", "messages": QUESTION, "temperature": 0, "max_completion_tokens": 64}
    ask |= {"tools": [openai.pydantic_function_tool(Capital)], "response_format": Capital, "parallel_tool_calls": False}
    (opening,) = post(lookup, "/tokenize", {"prompt": "<"})["tokens"]
    parse = lookup.openai().chat.completions.parse
    called, answered = (parse(**ask, logit_bias={opening: bias}).choices[0].message for bias in (30, -100))
    assert isinstance(called.tool_calls[0].function.parsed_arguments, Capital)
    assert (type(answered.parsed), answered.tool_calls) == (Capital, None)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({"regex": "(Rome|Paris)!"}, "Paris!"), ({"ebnf": 'root ::= "It is " ("Rome" | "Paris")'}, "It is Paris")],
)
def test_regex_and_ebnf(lookup, fields, expected):
    assert only(chat(lookup, QUESTION, **fields))["message"]["content"] == expected


def test_forced_tokens_are_drafts(lookup):
    reply = chat(lookup, "Hi", json_schema={"const": {"unlikely words": "never seen in this prompt"}})
    assert json.loads(only(reply)["message"]["content"]) == {"unlikely words": "never seen in this prompt"}
    assert accepted(reply) > 0


def test_prediction_feeds_the_drafter_and_speculate_turns_it_off(lookup):
    def ask(**fields):
        return chat(lookup, "Describe a cat.", max_tokens=24, **fields)

    unaided = ask()
    prediction = {"type": "content", "content": [{"type": "text", "text": only(unaided)["message"]["content"]}]}
    aided = ask(prediction=prediction)
    off = ask(prediction=prediction, speculate=False)
    assert unaided["choices"] == aided["choices"] == off["choices"]
    assert accepted(aided) > accepted(unaided) + 10
    assert off["sglext"]["spec_tokens_details"]["spec_num_proposed_drafts"] == 0


def test_extensions_appear_only_when_asked_for(lookup):
    reply = post(lookup, CHAT, {"messages": REPEAT, "max_tokens": 2, "logprobs": True})
    assert "sglext" not in reply
    assert "drafted" not in only(reply)["logprobs"]["content"][0]


def test_text_parts_and_the_developer_role(lookup):
    parts = [{"type": "text", "text": "12"}, {"type": "text", "text": "34"}]
    spelled = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    usual = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "12\n34"}]
    first, second = (chat(lookup, messages, max_tokens=3, logprobs=True) for messages in (spelled, usual))
    assert first["choices"] == second["choices"]


def test_continue_final_message(lookup):
    messages = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    assert only(chat(lookup, messages, continue_final_message=True, max_tokens=1))["message"]["content"] == " Paris"


def test_reasoning_is_separated_unless_asked_otherwise(thinking):
    def message(**fields):
        return only(chat(thinking, THOUGHT * 8, max_tokens=6, **fields))["message"]

    whole = message()
    chunks = chat(thinking, THOUGHT * 8, max_tokens=6, stream=True)
    assert (joined(chunks, "reasoning_content"), joined(chunks, "content")) == ("green blue black", whole["content"])
    assert message(separate_reasoning=False)["content"].startswith(" green blue black</think>")
    off = message(chat_template_kwargs={"enable_thinking": False}, regex="yes")
    assert (off["reasoning_content"], off["content"]) == (None, "yes")


def test_a_constrained_reply_is_not_taken_for_reasoning(one_slot):
    """This server expects reasoning first, but its model has no token that could end it."""
    assert only(chat(one_slot, "Hi", max_tokens=2))["message"]["reasoning_content"]
    assert only(chat(one_slot, "Hi", regex="yes"))["message"]["content"] == "yes"


def test_chat_takes_its_defaults_from_the_model(thinking):
    """The model's defaults are temperature 2 and top-k 1."""
    default, spelled, greedy = (
        only(chat(thinking, "Once", max_tokens=8, logprobs=True, return_spec_tokens_details=False, **fields))
        for fields in ({"temperature": None}, {"temperature": 2, "top_k": 1}, {"temperature": 0})
    )
    assert default == spelled != greedy


def test_chat_bytes_join_to_the_content(lookup):
    choice = only(chat(lookup, "Hi", regex="🦅雪", logprobs=True))
    *entries, _ = choice["logprobs"]["content"]
    assert len(entries) > 2
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == choice["message"]["content"] == "🦅雪"


def test_batched_text_and_token_prompts(lookup):
    texts = [LOOP, "The capital of France is"]
    reply = complete(lookup, texts, n=2, max_tokens=1, echo=True)
    assert [choice["text"] for choice in reply["choices"]] == [LOOP + " red"] * 2 + [texts[1] + " Paris"] * 2
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    ids = post(lookup, "/tokenize", {"prompt": texts})["tokens"]
    assert complete(lookup, ids, n=2, max_tokens=1, echo=True)["choices"] == reply["choices"]
    assert reply["usage"]["prompt_tokens"] == sum(map(len, ids))


def test_choices_under_one_seed_differ_and_repeat(lookup):
    first, second = (complete(lookup, "Once", n=3, seed=1, temperature=1.5, max_tokens=6)["choices"] for _ in "12")
    assert first == second
    assert len({choice["text"] for choice in first}) == 3


def test_echo_offsets_point_at_their_tokens(lookup):
    fields = {"prompt": "é 🦅 " + LOOP, "echo": True, "logprobs": 1, "max_tokens": 8, "stop": "blue black purple"}
    choice = only(complete(lookup, **fields))
    logprobs = choice["logprobs"]
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert token.startswith("bytes:\\x") or choice["text"].startswith(token, offset)
    parts = streamed(complete(lookup, stream=True, **fields))
    assert "".join(part["text"] for part in parts) == choice["text"]
    assert {key: [item for part in parts for item in part["logprobs"][key]] for key in logprobs} == logprobs


def test_an_added_bos_has_no_width(thinking):
    choice = only(complete(thinking, "Hello there", echo=True, logprobs=0, max_tokens=0))
    assert (choice["text"], choice["finish_reason"]) == ("Hello there", "length")
    assert choice["logprobs"]["tokens"] == ["<|im_start|>", "Hello", " there"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 5]


def test_cache_salt_separates_caches(lookup):
    replies = [complete(lookup, max_tokens=1, cache_salt=salt) for salt in ("one", "one", "two")]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 32, 0]


def test_min_tokens_outlasts_the_end_token(lookup):
    short = chat(lookup, QUESTION)["usage"]["completion_tokens"]
    assert chat(lookup, QUESTION, min_tokens=short + 3, max_tokens=short + 3)["usage"]["completion_tokens"] == short + 3
