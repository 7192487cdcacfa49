"""What gives way when memory is short, and in which order."""

import pytest

from tercel.core.errors import RequestError
from tests.support.fake import fake_engine
from tests.support.running import accepted, request, run, step

FIXED = {"speculative_adaptive": False, "speculative_num_draft_tokens": 16}


def long_request(rid, length=60, **options):
    return request([1 + rid % 11, 1 + rid // 11, 3], rid, max_new_tokens=length, ignore_eos=True, **options)


def test_a_full_cache_does_not_lower_acceptance():
    empty, full = (fake_engine("EAGLE", tokens=160, **FIXED) for _ in range(2))
    fillers = [long_request(rid) for rid in range(1, 9)]
    for filler in fillers:
        filler.speculate = False
        run(full, [filler])
    assert full.load().free_tokens <= 16
    evicted = full.load().evicted_tokens
    (cold,) = run(empty, [long_request(0)])
    (crowded,) = run(full, [long_request(0)])
    assert crowded.last.speculation == cold.last.speculation
    assert accepted([cold]) > 20
    assert full.load().evicted_tokens > evicted


def test_trees_shrink_before_anyone_is_retracted():
    loop = fake_engine("EAGLE", tokens=2 * 63, page_size=1, **FIXED)
    for rid in range(2):
        loop.add(long_request(rid))
    leased_slots = set()
    plan = loop.scheduler.plan
    loop.scheduler.plan = lambda: [leased_slots.add(scheduled.draft_slots) or scheduled for scheduled in plan()]
    while loop.busy:
        step(loop, {})
    assert len(leased_slots - {0}) > 1
    assert loop.load().retractions == 0


def test_a_request_that_fits_only_without_speculation_is_served():
    (answer,) = run(fake_engine("EAGLE", tokens=64, **FIXED), [long_request(0, length=61)])
    assert answer == run(fake_engine(), [long_request(0, length=61)])[0]


def test_a_request_that_can_never_fit_is_refused_at_once():
    loop = fake_engine("EAGLE", tokens=64, context_length=1000)
    with pytest.raises(RequestError, match="KV pool"):
        loop.add(long_request(0, length=62))
    assert not loop.busy


@pytest.mark.parametrize("ignore_eos", [False, True])
@pytest.mark.parametrize(("conservativeness", "admitted"), [(0.0, 8), (1.0, 4), (2.0, 2)])
def test_admission_reserves_a_share_of_the_remaining_output(conservativeness, admitted, ignore_eos):
    loop = fake_engine(tokens=256, page_size=1, schedule_conservativeness=conservativeness)
    for rid in range(8):
        loop.add(request([rid + 1], rid, max_new_tokens=120, ignore_eos=ignore_eos))
    assert len(loop.scheduler.plan()) == admitted


def test_infinite_conservativeness_reserves_all_of_the_output_also_if_that_is_none():
    loop = fake_engine(tokens=256, page_size=1, schedule_conservativeness=float("inf"))
    for rid, length in enumerate([0, 120, 120, 120]):
        loop.add(request([rid + 1], rid, max_new_tokens=length))
    assert len(loop.scheduler.plan()) == 3


def test_decoding_goes_on_while_a_long_prompt_is_prefilled_in_chunks():
    loop = fake_engine(chunked_prefill_size=8)
    answers = {}
    loop.add(long_request(0))
    step(loop, answers)
    loop.add(request([2] * 80, "long"))
    for _ in range(9):
        step(loop, answers)
    assert len(answers["0"].tokens) == 10
    assert "long" not in answers
