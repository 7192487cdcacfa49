"""Programs that were written for OpenAI, vLLM, llama.cpp or SGLang, against real weights."""

from pathlib import Path

import openai
import pytest
from pydantic import BaseModel, Field

from tests.server.client import (
    COMPLETIONS,
    LOOP,
    chat,
    complete,
    generate,
    load,
    metric,
    only,
    open_stream,
    post,
    unread_request,
    wait_until_open,
)

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("content", "max_tokens", "words"),
    [
        ("word " * 300, None, "is longer than the model's context length (256 tokens)"),
        ("word " * 60_000, None, "is longer than the model's context length (256 tokens)"),
        ("word", 32_000, "Requested token count exceeds the model's maximum context length of 256 tokens"),
    ],
    ids=["a long prompt", "a huge prompt", "a large max_tokens"],
)
def test_an_agent_can_tell_that_it_must_shorten_its_history(small_pool, stream, content, max_tokens, words):
    messages = [{"role": "user", "content": content}]
    with pytest.raises(openai.BadRequestError) as refusal:
        small_pool.openai().chat.completions.create(model="m", messages=messages, max_tokens=max_tokens, stream=stream)
    assert refusal.value.code == "context_length_exceeded"
    assert words in refusal.value.body["message"]
    assert refusal.value.response.json()["code"] == 400


def test_the_models_card_has_the_length_that_fits(small_pool):
    length = small_pool.openai().models.list().data[0].max_model_len
    for max_tokens, status in ((length - 1, 200), (length, 400)):
        body = {"prompt": [1], "max_tokens": max_tokens, "logit_bias": {"2": 100}}  # token 2 ends the reply
        assert small_pool.http.post(COMPLETIONS, json=body).status_code == status


def test_a_pydantic_model_with_an_unknown_format_is_filled_in(lookup):
    class Backup(BaseModel):
        folder: Path = Field(json_schema_extra={"maxLength": 8})

    reply = lookup.openai().chat.completions.parse(model="m", messages=HELLO, response_format=Backup, temperature=0)
    assert isinstance(reply.choices[0].message.parsed.folder, Path)


def test_vllms_choices_are_enforced(lookup):
    choices = ["1+1 (é)", "a|b"]
    assert only(chat(lookup, HELLO, guided_choice=choices))["message"]["content"] in choices


def test_a_top_p_of_zero_is_greedy(lookup):
    texts = [
        only(complete(lookup, "Once", max_tokens=4, **fields))["text"]
        for fields in ({}, {"temperature": 9, "top_p": 0})
    ]
    assert texts[0] == texts[1]


def test_a_completion_may_go_without_special_tokens(thinking):
    counts = [
        complete(thinking, "a", max_tokens=0, add_special_tokens=add)["usage"]["prompt_tokens"] for add in (True, False)
    ]
    assert counts == [2, 1]


def test_tokenize_counts_what_the_chat_route_reads(lookup):
    body = {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "now"}}]}
    assert post(lookup, "/tokenize", body)["count"] == chat(lookup, max_tokens=0, **body)["usage"]["prompt_tokens"]


def test_metrics_have_sglangs_labels(lookup):
    def figures():
        streamed = [metric(lookup, "generation_tokens_total", is_streaming=label) for label in ("true", "false")]
        return [*streamed, metric(lookup, "cached_tokens_total", cache_source="device")]

    complete(lookup, max_tokens=1)
    before = figures()
    complete(lookup, max_tokens=3, stream=True)
    meta = generate(lookup, LOOP, {"max_new_tokens": 2})["meta_info"]
    assert [now - old for now, old in zip(figures(), before, strict=True)] == [3, 2, 64]
    assert meta["cached_tokens_details"] == {"device": 32, "host": 0, "storage": 0}


def test_the_total_of_tokens_includes_requests_that_wait(one_slot):
    with open_stream(one_slot), unread_request(one_slot, {"prompt": [1] * 100}):
        wait_until_open(one_slot, 2)
        now = load(one_slot)
    assert now["num_total_tokens"] == now["num_used_tokens"] + 100
    wait_until_open(one_slot, 0)
