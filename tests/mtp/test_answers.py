"""The same answer as plain decoding, on checkpoints that have learnt a pattern, so that drafts are accepted."""

import contextlib
import functools

import numpy as np
import pytest

from tests.disaggregation.pair import handed_off, serve, settle
from tests.mtp.checkpoints import TOKENS, pattern
from tests.support.heads import write_head
from tests.support.running import accepted, request, run, start, watch_drafts

pytestmark = pytest.mark.mtp
ALONE = {"speculative_adaptive": False}  # no lookup beside the draft


def asked():
    """One crosses a segment of the attention kernel, and the hot one makes drafts fail."""
    return [
        request(pattern(1, 65), "greedy", max_new_tokens=40),
        request(TOKENS[:33], "hot", max_new_tokens=40, temperature=2.0, sampling_seed=1, prompt_start=20),
        request(pattern(2, 240), "long", max_new_tokens=30),
        request([5], "short", max_new_tokens=40, temperature=1.0, sampling_seed=2),
    ]


@functools.cache
def plain(folder, **flags):
    """Each request alone and cold."""
    loop = start(folder, speculative_algorithm="NONE", disable_radix_cache=True, threads=1, **flags)
    return [run(loop, [entry])[0] for entry in asked()]


def test_the_draft_is_chosen_by_default_and_most_of_its_tokens_are_accepted(trained):
    loop = start(trained.folder, **trained.flags, **ALONE)
    assert loop.info.config.speculative_algorithm == ("FROZEN_KV_MTP" if trained.flags else "NEXTN")
    answers = run(loop, asked())
    assert answers == plain(trained.folder)
    assert accepted(answers[:1]) > 20
    assert 0 < accepted(answers[1:2]) < 35


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {**ALONE, "chunked_prefill_size": 7, "page_size": 5, "threads": 3},
        {**ALONE, "speculative_num_steps": 8, "speculative_eagle_topk": 8, "speculative_num_draft_tokens": 64},
        {**ALONE, "speculative_draft_model_quantization": "int4", "page_size": 1},
    ],
    ids=["planned", "chunked", "wide", "int4 draft"],
)
def test_no_schedule_changes_an_answer(trained, flags):
    assert run(start(trained.folder, **trained.flags, **flags), asked()) == plain(trained.folder)


def test_every_variant_answers_as_plain_decoding_when_quantised(any_pair):
    """These drafts are random, but a wide tree over a small vocabulary still hits."""
    wide = {"speculative_eagle_topk": 16, "speculative_num_draft_tokens": 40, "speculative_num_steps": 2}
    answers = run(start(any_pair.folder, quantization="int8", **any_pair.flags, **ALONE, **wide), asked())
    assert answers == plain(any_pair.folder, quantization="int8")
    assert accepted(answers) > 0


def test_the_torch_backend_drafts_too(trained):
    (answer,) = run(start(trained.folder, device="torch", threads=1, **trained.flags, **ALONE), asked()[:1])
    assert answer.tokens == plain(trained.folder)[0].tokens
    assert accepted([answer]) > 20


def watched(pair, **flags):
    """An engine that notes its draft's logits at each root, since a wrong draft would not show in the answer."""
    loop = start(pair.folder, speculative_num_steps=1, threads=1, **pair.flags, **ALONE, **flags)
    loop.seen = {}
    watch_drafts(loop.runner.speculator.drafters[-1], loop.seen.__setitem__)
    return loop


def assert_same_drafts(loop, reference):
    shared = loop.seen.keys() & reference.seen.keys()
    assert len(shared) > 10
    assert all(np.array_equal(loop.seen[text], reference.seen[text]) for text in shared)


def test_a_cache_hit_has_bigram_keys_and_the_same_drafts(trained):
    cold = watched(trained)
    warm = watched(trained)
    run(warm, [request(pattern(1, 65), max_new_tokens=1)])
    (answer,) = run(warm, asked()[:1])
    assert answer.last.cached_tokens == 48
    assert [answer] == run(cold, asked()[:1])
    assert_same_drafts(warm, cold)


def test_retraction_changes_neither_answers_nor_drafts(trained):
    def crowd():
        return [request(pattern(first, 20), first, max_new_tokens=60) for first in range(4)]

    roomy = watched(trained)
    tight = watched(trained, max_total_tokens=160, schedule_conservativeness=0.0)
    answers = run(tight, crowd())
    assert answers == run(roomy, crowd())
    assert all(answer.last.speculation.accepted for answer in answers)
    assert sum(answer.last.retractions for answer in answers) > 0
    assert_same_drafts(tight, roomy)


def test_kv_moves_from_a_prefill_worker_to_a_decode_worker(trained):
    alone = watched(trained)
    entry = asked()[0]
    with (
        contextlib.closing(watched(trained, disaggregation_mode="prefill")) as prefill,
        contextlib.closing(watched(trained, disaggregation_mode="decode")) as decode,
    ):
        answer = serve(decode, handed_off(prefill, entry))
        settle(prefill, decode)
    assert answer.last.transferred_tokens == 48
    assert [answer] == run(alone, [entry])
    assert_same_drafts(decode, alone)


@pytest.mark.parametrize(
    ("case", "values"), [("deepseek", 3 * (20 + 8)), ("gemma", 2 * 2 * (8 + 24 + 8)), ("glm", 3 * 2 * 2 * 16)]
)
def test_the_cache_holds_only_compressed_and_unshared_kv(pairs, case, values):
    store = start(pairs(case).folder, speculative_algorithm="NONE").runner.target.store
    sizes = {group: store.shape.groups[group].bytes_per_token for group in store.groups}
    assert sum(sizes.values()) == 2 * values
    for group, size in sizes.items():
        store.export_pages(group, [0], np.empty(8 * size, np.uint16))  # the store checks this size against its own


@pytest.mark.parametrize("case", ["deepseek", "gemma"])
def test_other_drafters_serve_these_targets(pairs, tmp_path, case):
    folder = pairs(case, trained=True).folder
    wide = {"speculative_eagle_topk": 16, "speculative_num_draft_tokens": 64, "speculative_num_steps": 2}
    for algorithm, draft in (("STANDALONE", folder), ("EAGLE3", write_head(tmp_path, pairs("glm").folder))):
        flags = {"speculative_algorithm": algorithm, "speculative_draft_model_path": str(draft)}
        answers = run(start(folder, **flags, **ALONE, **wide), asked())
        assert answers == plain(folder)
        assert accepted(answers) > 0
