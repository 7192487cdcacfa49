"""Random arrivals, aborts and small pools on the fake model, with both page audits after every step."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from tercel.disaggregation import tcp
from tests.disaggregation.pair import settle, step
from tests.engine.test_schedules import check_draft, random_groups, random_request
from tests.support.fake import fake_engine
from tests.support.running import run, watch_drafts


@pytest.fixture(autouse=True)
def one_page_in_each_chunk(monkeypatch):
    monkeypatch.setattr(tcp, "_CHUNK_BYTES", 1)


def random_pair(rng, algorithm):
    shared = {"tokens": rng.choice([32, 48, 64]), "page_size": rng.choice([1, 2, 3, 4]), "speculative_adaptive": False}
    shared |= random_groups(rng, algorithm)
    return [
        fake_engine(
            algorithm,
            disaggregation_mode=role,
            chunked_prefill_size=rng.choice([3, 8, -1]),
            schedule_conservativeness=rng.choice([0.0, 0.0, 1.0]),
            disable_radix_cache=rng.random() < 0.1,
            spare_pages=rng.choice([0, 4, None]),
            **shared,
        )
        for role in ("prefill", "decode")
    ]


def run_schedule(rng, prefill, decode, plain, seen):
    stems = [rng.choices(range(1, 6), k=24) for _ in range(2)]
    requests = {str(rid): random_request(rng, rid, stems, decode.info.room) for rid in range(rng.randint(2, 8))}
    arriving = list(requests.values())
    prefilled = {}
    answers = {}
    while arriving or prefill.busy or decode.busy:
        while arriving and rng.random() < 0.6:
            prefill.add(arriving.pop().for_prefill())
        if rng.random() < 0.05:
            rng.choice([prefill, decode]).abort(rng.choice(list(requests)))
        step(prefill, prefilled)
        while prefilled:
            rid, outcome = prefilled.popitem()
            decode.add(replace(requests[rid], hand_off=outcome.last.hand_off))
        step(decode, answers)
    settle(prefill, decode)
    for rid, entry in requests.items():
        answer = answers[rid]
        (expected,) = run(plain, [entry])
        if answer.finish.reason == "abort":
            assert answer.logprobs == expected.logprobs[: len(answer.tokens)]
            seen["aborts"] += 1
            continue
        last = answer.last
        assert answer == expected
        assert last.cached_tokens + last.transferred_tokens < len(entry.prompt)
        seen.update(both=bool(last.cached_tokens and last.transferred_tokens), retractions=last.retractions)
        seen.update(transferred=last.transferred_tokens, accepted=last.speculation.accepted)
        seen["states"] += bool(last.transferred_tokens and decode.runner.target.store.states)


@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE", "EAGLE"])
def test_any_schedule_gives_the_answer_of_one_worker(algorithm, caplog):
    plain = fake_engine(disable_radix_cache=True)
    seen = Counter()
    for seed in range(30):
        prefill, decode = random_pair(rng := random.Random(f"{algorithm} {seed}"), algorithm)
        if decode.drafter:
            watch_drafts(decode.drafter, check_draft)
        run_schedule(rng, prefill, decode, plain, seen)
        prefill.close()
        decode.close()
    assert all(seen[event] for event in ("aborts", "retractions", "both", "accepted", "states")), seen
    assert seen["transferred"] > 300
    assert "--disaggregation-timeout" not in caplog.text
    assert "pages that were not offered" not in caplog.text
