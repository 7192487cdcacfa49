"""The same answer under random schedules, on the fake model, with the page audit after every step."""

import dataclasses
import random
from collections import Counter

import numpy as np
import pytest

from tercel.core.request import LogprobOptions
from tests.support.fake import RECURRENT, VOCAB, fake_engine, logits_of, state_of
from tests.support.running import request, run, step, watch_drafts

SCHEDULES = {"NONE": 500, "NGRAM": 500, "STANDALONE": 600, "EAGLE": 800}


def random_request(rng, rid, stems, room):
    prompt = rng.choice(stems)[: rng.randint(0, 24)] + rng.choices(range(VOCAB), k=rng.randint(0, 4))
    prompt = prompt[: room - 1] or [1]
    limit = rng.randint(0, min(20, room - len(prompt)))
    options = {
        "temperature": rng.choice([0.3, 1.0]),
        "top_k": 4,
        "top_p": 0.8,
        "min_p": 0.1,
        "frequency_penalty": 0.3,
        "presence_penalty": -0.3,
        "repetition_penalty": 1.2,
        "logit_bias": {rng.randrange(VOCAB): -100.0},
        "stop": ["ef", "cdb"],
        "stop_token_ids": [7],
        "min_new_tokens": limit // 2,
        "ignore_eos": True,
    }
    chosen = {name: value for name, value in options.items() if rng.random() < 0.25}
    entry = request(prompt, rid, max_new_tokens=limit, sampling_seed=rng.randrange(3), **chosen)
    if rng.random() < 0.2:
        entry.logprobs = LogprobOptions(1, [3], prompt_start=rng.randint(0, len(prompt)))
    entry.speculate = rng.random() < 0.9
    entry.cache_salt = rng.choice(["", "", "", "salt"])
    entry.call = rng.choice(["", "one", "one", "another"])
    return entry


def random_windows(rng, recurrent):
    """For each layer of a model. Most have a cache group of their own."""
    if recurrent and rng.random() < 0.5:
        return rng.choice([(RECURRENT, None), (RECURRENT, None), (RECURRENT,), (None, RECURRENT, 5)])
    return rng.choice([(None,), (2,), (5,), (None, 3), (7, None), (2, None, 9)])


def random_groups(rng, algorithm):
    """A head reads the target's features, so only a standalone draft is ever recurrent."""
    return {
        "windows": random_windows(rng, recurrent=True),
        "draft_windows": random_windows(rng, recurrent=algorithm == "STANDALONE"),
        "max_mamba_cache_size": rng.choice([3, 4, 5, 9, None]),
    }


def random_engine(rng, algorithm):
    page_size = rng.choice([1, 2, 3, 4, 16])
    return fake_engine(
        algorithm,
        tokens=rng.choice([32, 48, 64, 256]),
        page_size=page_size,
        **random_groups(rng, algorithm),
        spare_pages=rng.choice([0, 2, 8, None]),
        chunked_prefill_size=rng.choice([1, 3, 8, 17, -1]),
        max_running_requests=rng.choice([1, 3, 8]),
        schedule_conservativeness=rng.choice([0.0, 0.0, 1.0]),
        disable_radix_cache=rng.random() < 0.1,
        speculative_adaptive=algorithm != "NONE" and rng.random() < 0.25,
        speculative_num_steps=rng.randint(1, 5),
        speculative_eagle_topk=rng.randint(1, 4),
        speculative_num_draft_tokens=rng.choice([2, 4, 9, 64]),
    )


def check_draft(text, logits):
    """A wrong draft never changes the answer, so it needs its own check."""
    assert np.array_equal(logits, logits_of(state_of(text), blur=0.5)[0])


def run_schedule(seed, algorithm, plain, seen):
    rng = random.Random(f"{algorithm} {seed}")
    loop = random_engine(rng, algorithm)
    if loop.drafter:
        watch_drafts(loop.drafter, check_draft)
    windows = [group.window for group in loop.scheduler.pool.groups if group.window]
    hybrid = loop.runner.target.store.states is not None
    stems = [rng.choices(range(1, 6), k=24) for _ in range(2)]
    requests = [random_request(rng, rid, stems, loop.info.room) for rid in range(rng.randint(1, 6))]
    arriving = requests.copy()
    answers = {}
    while arriving or loop.busy:
        while arriving and rng.random() < 0.6:
            loop.add(arriving.pop())
        if rng.random() < 0.02:
            loop.abort(rng.choice(requests).rid)
        step(loop, answers)
        seen["slid"] += any(table.first for seq in loop.scheduler.running for table in seq.lease.tables)
    assert loop.load().held_tokens == 0
    for entry in requests:
        answer = answers[entry.rid]
        (expected,) = run(plain, [entry])
        if answer.finish.reason == "abort":
            assert answer.logprobs == expected.logprobs[: len(answer.tokens)]
            seen["aborts"] += 1
            continue
        assert answer == expected, f"schedule {seed}"
        stats = answer.last.speculation
        assert len(answer.tokens) == min(len(answer.tokens), 1) + stats.verify_count + stats.accepted
        assert answer.last.cached_tokens < len(entry.prompt)
        assert entry.speculate or not stats.proposed
        seen.update(accepted=stats.accepted, retractions=answer.last.retractions, cached=answer.last.cached_tokens)
        seen["cached past a window"] += any(answer.last.cached_tokens > window for window in windows)
        if hybrid:
            seen["resumed from a snapshot"] += answer.last.cached_tokens > 0
            seen["hybrid retractions"] += answer.last.retractions
    seen["evicted"] += loop.load().evicted_tokens


@pytest.mark.parametrize("algorithm", SCHEDULES)
def test_any_schedule_gives_the_answer_of_plain_decoding_alone_and_cold(algorithm):
    plain = fake_engine(disable_radix_cache=True)
    seen = Counter()
    for seed in range(SCHEDULES[algorithm]):
        run_schedule(seed, algorithm, plain, seen)
    events = ["aborts", "retractions", "cached", "evicted", "slid", "cached past a window"]
    events += ["resumed from a snapshot", "hybrid retractions"]
    assert all(seen[event] > 5 for event in events), seen
    assert algorithm == "NONE" or seen["accepted"] > SCHEDULES[algorithm]


def test_plain_decoding_is_the_model_read_left_to_right():
    tokens = [3, 1, 4, 1, 5]
    (answer,) = run(fake_engine(), [request(tokens, max_new_tokens=30, ignore_eos=True)])
    for _ in range(30):
        tokens.append(int(logits_of(state_of(tokens)).argmax()))
    assert answer.tokens == tokens[5:]


def test_choices_under_one_seed_differ_and_share_their_prefill():
    loop = fake_engine()
    first = request([1, 2, 3] * 20, max_new_tokens=20, temperature=1.0, sampling_seed=5, ignore_eos=True)
    answers = run(loop, [dataclasses.replace(first, rid=str(choice), choice=choice) for choice in range(3)])
    assert len({answer.text for answer in answers}) == 3
    assert [answer.last.cached_tokens for answer in answers] == [0, 48, 48]


def test_the_cache_is_told_the_accepted_path_of_every_step_also_when_nothing_moves():
    loop = fake_engine("EAGLE", speculative_adaptive=False, chunked_prefill_size=4)
    store = loop.runner.target.store
    commit = store.commit
    committed = []

    def watched(spans, paths):
        for span, path in zip(spans, paths, strict=True):
            assert span.start == len(committed)
            committed.extend([*span.tokens[: span.run], *(span.tokens[span.run + node] for node in path)])
        commit(spans, paths)

    store.commit = watched
    prompt = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3]
    (answer,) = run(loop, [request(prompt, max_new_tokens=40, ignore_eos=True)])
    assert answer.last.speculation.accepted
    assert committed == prompt + answer.tokens[:-1]
