"""The same answer on real weights: tokens, text and logprobs, bit for bit."""

import pytest

from tests.support.heads import write_head
from tests.support.running import MEDIUM, SMALL, accepted, request, run, start

TEXTS = (
    "red green blue black white " * 8,
    "<|im_start|>user\nWrite a Python function that reverses a list.<|im_end|>\n<|im_start|>assistant\n",
    "The three primary colours are red, yellow and blue. Mixing two of the three primary colours gives",
)
SAMPLING = ({}, {"temperature": 0.8, "top_p": 0.95, "frequency_penalty": 0.1, "sampling_seed": 7})


def requests(loop):
    return [
        request(loop.tokenizer.encode(text), f"{index}-{kind}", max_new_tokens=24, **sampling)
        for index, text in enumerate(TEXTS)
        for kind, sampling in enumerate(SAMPLING)
    ]


def alone_and_cold(model, **flags):
    loop = start(model, speculative_algorithm="none", disable_radix_cache=True, threads=2, **flags)
    return [run(loop, [entry])[0] for entry in requests(loop)]


@pytest.fixture(scope="module")
def plain():
    return alone_and_cold(SMALL)


@pytest.mark.parametrize(
    "flags",
    [
        {"speculative_algorithm": "NONE", "threads": 1, "chunked_prefill_size": 5, "page_size": 1},
        {"speculative_adaptive": False, "chunked_prefill_size": 19},
        {"speculative_adaptive": False, "threads": 64},
        {"speculative_draft_model_path": SMALL, "speculative_adaptive": False, "threads": 1, "page_size": 8},
    ],
    ids=["plain", "lookup", "64 threads", "draft"],
)
def test_batched_then_cached_equals_alone_and_cold(plain, flags):
    loop = start(SMALL, **flags)
    cold = run(loop, requests(loop))
    warm = run(loop, requests(loop))
    assert cold == plain
    assert warm == plain
    assert all(answer.last.cached_tokens >= 16 for answer in warm)
    assert (accepted(cold) > 30) == (loop.info.config.speculative_algorithm != "NONE")


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_a_smaller_model_drafts_for_a_larger_one(quantization):
    loop = start(MEDIUM, speculative_draft_model_path=SMALL, quantization=quantization)
    assert loop.info.config.speculative_algorithm == "STANDALONE"
    answers = [run(loop, [entry])[0] for entry in requests(loop)]
    assert accepted(answers) > 10
    assert answers == alone_and_cold(MEDIUM, quantization=quantization)


def test_sixteen_long_requests_share_a_small_pool_under_eagle(tmp_path):
    roomy = start(SMALL, speculative_algorithm="NONE")
    crowd = [
        request(roomy.tokenizer.encode(f"{rid}. {TEXTS[rid % 3]}"), rid, max_new_tokens=200, ignore_eos=True)
        for rid in range(16)
    ]
    head = write_head(tmp_path, roomy.info.model_folder, draft_vocab_size=512)
    tight = start(SMALL, speculative_draft_model_path=str(head), max_total_tokens=512)
    answers = run(tight, crowd)
    assert tight.load().retractions > 0
    assert accepted(answers) > 0  # the head is random, so these come from lookup in the same trees
    assert answers == run(roomy, crowd)
