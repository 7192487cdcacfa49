"""How /generate gives each prompt its fields, and how little work that takes."""

from collections import Counter
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest

from tercel.protocol import fields
from tercel.protocol.request import split_prompts
from tercel.protocol.sglang.body import GenerateBody

MODEL_WITHOUT_LIMITS = SimpleNamespace(check_count=lambda sequences: None)
PROMPTS = 8
SHARED = {"prediction": "é", "token_ids_logprob": [1, 2], "sampling_params": {"logit_bias": {"5": 1}, "n": 2}}


def read_prompts(values):
    request, _ = GenerateBody.read(values).to_request(MODEL_WITHOUT_LIMITS, values)
    return request.prompts


@pytest.mark.parametrize("own", [{}, {"speculate": [False] * PROMPTS}], ids=["all shared", "one for each prompt"])
def test_a_shared_value_is_read_once(own):
    with mock.patch.object(fields, "read_value", wraps=fields.read_value) as read_value:
        prompts = read_prompts({"text": ["a"] * PROMPTS} | SHARED | own)
    reads = Counter(call.args[0] for call in read_value.call_args_list)
    assert [reads[name] for name in (*SHARED, "sampling_params.logit_bias")] == [1, 1, 1, 1]
    assert reads["speculate"] == (PROMPTS if own else 0)
    given = [(prompt.prediction, prompt.sampling.logit_bias, prompt.choices, prompt.speculate) for prompt in prompts]
    assert given == [("é", {5: 1.0}, 2, not own)] * PROMPTS


def test_a_list_gives_each_prompt_its_value_and_a_null_the_default():
    values = {"text": ["a", "b"], "cache_salt": "s", "prediction": ["x", None], "sampling_params": [None, {"n": 3}]}
    given = [(prompt.cache_salt, prompt.prediction, prompt.choices) for prompt in read_prompts(values)]
    assert given == [("s", "x", 1), ("s", "", 3)]


def test_ascii_text_is_checked_without_a_copy():
    with mock.patch.object(msgspec.msgpack, "encode", wraps=msgspec.msgpack.encode) as encode:
        read_prompts({"text": "a", "prediction": "b"})
    encode.assert_not_called()


@pytest.mark.parametrize("ids", [[], [1, 2]])
def test_one_prompt_of_ids_is_not_copied(ids):
    (prompt,), is_batch = split_prompts(ids)
    assert prompt is ids
    assert not is_batch
