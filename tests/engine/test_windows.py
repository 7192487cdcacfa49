"""Sliding windows on real kernels: freeing the old pages changes no bit."""

import random
from dataclasses import replace

import pytest

from tests.support.running import accepted, request, run, start
from tests.support.tiny import write_model

PROMPT = random.Random(0).choices(range(96), k=900)
LONG = {"sliding_window": 20, "max_position_embeddings": 4096}
MODELS = {"mistral": LONG, "qwen2": LONG | {"use_sliding_window": True, "max_window_layers": 1}}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp(request.param), request.param, **MODELS[request.param])


@pytest.mark.parametrize("drafts", [False, True])
def test_a_text_far_longer_than_the_window_group_has_the_bits_of_one_pass(folder, drafts):
    entry = request(PROMPT, max_new_tokens=40, temperature=0.7, sampling_seed=1)
    whole = start(folder, speculative_algorithm="NONE", chunked_prefill_size=-1, threads=1)
    (expected,) = run(whole, [entry])

    flags = {"speculative_draft_model_path": str(folder), "speculative_adaptive": False} if drafts else {}
    loop = start(folder, chunked_prefill_size=32, threads=1, max_running_requests=2, max_total_tokens=1024, **flags)
    (window,) = [group for group in loop.scheduler.pool.groups if group.window]
    assert window.size * 16 < len(PROMPT) / 2
    answers = run(loop, [entry, replace(entry, rid="twin")])
    assert answers == [expected] * 2
    next_turn = replace(entry, prompt=PROMPT + expected.tokens)
    answers += run(loop, [next_turn])
    assert answers[2:] == run(whole, [next_turn])
    assert [answer.last.cached_tokens for answer in answers] == [0, 896, 928]
    assert accepted(answers) > 0 or not drafts
