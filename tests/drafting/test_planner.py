"""Never slower, on a simulated clock: the fake models charge a stated cost for each pass."""

import gc
import random

import pytest

from tercel.drafting.costs import CostCurve
from tercel.drafting.forecast import Forecast
from tercel.drafting.ledger import Ledger
from tercel.drafting.recycling import RecyclingDrafter
from tercel.scheduling.sequence import SequenceState
from tests.support.fake import fake_engine
from tests.support.running import accepted, request, run

USELESS = {"blur": 30.0, "habit": 0.0}


def workload(count, length=200, seed=0, **sampling):
    rng = random.Random(seed)
    return [
        request(rng.choices(range(12), k=10), rid, max_new_tokens=length, ignore_eos=True, **sampling)
        for rid in range(count)
    ]


def seconds(loop, requests):
    started = loop.clock.now
    run(loop, requests)
    return loop.clock.now - started


def in_turn(loop, requests):
    return sum(seconds(loop, [one]) for one in requests)


def speedup(requests, algorithm="STANDALONE", habit=2.5, knee=16, **options):
    plain = seconds(fake_engine(tokens=20_000, habit=habit, knee=knee), requests)
    return plain / seconds(fake_engine(algorithm, tokens=20_000, habit=habit, knee=knee, **options), requests)


@pytest.mark.parametrize("algorithm", ["STANDALONE", "EAGLE"])
def test_a_good_drafter_pays(algorithm):
    assert speedup(workload(1), algorithm) > 3


@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("drafter", [{}, USELESS | {"draft_cost": 0.5, "speculative_adaptive": False}])
def test_the_reported_speedup_is_close_to_the_real_one(drafter, count):
    requests = workload(count)
    loop = fake_engine("STANDALONE", tokens=20_000, **drafter)
    before = loop.load()
    real = seconds(fake_engine(tokens=20_000, habit=drafter.get("habit", 2.5)), requests) / seconds(loop, requests)
    assert loop.load().speedup_since(before) == pytest.approx(real, rel=0.1)
    assert abs(real - 1) > 0.25


def test_no_speedup_is_reported_without_speculation():
    loop = fake_engine()
    before = loop.load()
    run(loop, workload(1, length=5))
    assert loop.load().speedup_since(before) is None


def test_shared_noise_keeps_the_gain_at_a_high_temperature():
    assert speedup(workload(1, temperature=1.5, sampling_seed=1), habit=0.0) > 0.85 * speedup(workload(1), habit=0.0)


@pytest.mark.parametrize("knee", [2, 16])
@pytest.mark.parametrize("count", [1, 4, 16, 40])
@pytest.mark.parametrize("drafter", [USELESS | {"draft_cost": 0.3}, {"draft_cost": 2.0}, {"draft_cost": 0.1}])
def test_no_drafter_makes_it_slower(drafter, count, knee):
    assert speedup(workload(count, length=max(1000 // count, 100)), knee=knee, **drafter) > 0.97


@pytest.mark.parametrize("count", [1, 16])
def test_a_useless_head_costs_only_the_writing_of_its_kv(count):
    options = USELESS | {"draft_cost": 0.02}
    assert speedup(workload(count, length=max(1000 // count, 100)), "EAGLE", **options) > 0.99 / 1.02


@pytest.mark.parametrize("knee", [3, 10])
@pytest.mark.parametrize(("algorithm", "cost"), [("STANDALONE", 0.14), ("STANDALONE", 0.3), ("EAGLE", 0.005)])
@pytest.mark.parametrize("prompt", [20, 150])
def test_a_useless_draft_costs_a_fresh_server_little_on_short_answers(algorithm, cost, prompt, knee):
    """The answers end at a stop token after about ten, and their limit does not give that away."""
    rng = random.Random(0)
    requests = [request(rng.choices(range(12), k=prompt), max_new_tokens=500, stop_token_ids=[7]) for _ in range(20)]
    lookup = in_turn(fake_engine("NGRAM", habit=0.0, knee=knee), requests)
    assert lookup / in_turn(fake_engine(algorithm, knee=knee, draft_cost=cost, **USELESS), requests) > 0.97


def test_guessing_the_stop_token_earns_a_draft_nothing():
    """The answers have two or three tokens, so even a draft that is always right cannot pay."""
    rng = random.Random(0)
    stops = list(range(6, 12))
    requests = [request(rng.choices(range(12), k=6), max_new_tokens=500, stop_token_ids=stops) for _ in range(300)]
    lookup = in_turn(fake_engine("NGRAM", habit=0.0, knee=10), requests)
    assert lookup / in_turn(fake_engine("STANDALONE", habit=0.0, knee=10, blur=0.1, draft_cost=0.35), requests) > 0.97


def test_choices_that_share_a_prompt_are_charged_for_it_once(monkeypatch):
    charges = []
    monkeypatch.setattr(Ledger, "read", lambda _, seconds: charges.append(seconds))
    prompt = random.Random(0).choices(range(12), k=400)
    sampling = {"max_new_tokens": 50, "ignore_eos": True, "temperature": 1.0}
    loop = fake_engine("STANDALONE", habit=0.0, knee=40, blur=0.4, draft_cost=0.14)
    run(loop, [request(prompt, index, sampling_seed=index, **sampling) for index in range(8)])
    assert 1 <= sum(charges) / loop.drafter.model.seconds(len(prompt)) < 2


def test_plain_requests_do_not_make_a_head_idle():
    plain, drafted = workload(2, length=20)
    plain.speculate = False
    loop = fake_engine("EAGLE", blur=0.0, speculative_adaptive=False)
    run(loop, [plain])
    assert run(loop, [drafted])[0].last.speculation.histogram[0] <= 1  # the last token needs no draft


@pytest.mark.parametrize("algorithm", ["STANDALONE", "EAGLE"])
def test_an_idle_engine_keeps_no_sequence(algorithm):
    loop = fake_engine(algorithm, blur=0.0)
    (asked,) = workload(1, length=20)
    run(loop, [asked])
    gc.collect()
    assert not [seq for seq in gc.get_objects() if type(seq) is SequenceState and seq.request is asked]


def test_a_long_prompt_waits_until_its_answer_outlasts_the_recent_ones():
    def asked(**sampling):
        return request(rng.choices(range(12), k=300), max_new_tokens=200, **sampling)

    rng = random.Random(0)
    loop = fake_engine("STANDALONE", draft_cost=0.1, habit=0.0, knee=4)
    run(loop, workload(1))
    in_turn(loop, [asked(stop_token_ids=list(range(4, 12))) for _ in range(4)])
    read = loop.drafter.model.rows
    in_turn(loop, [asked(stop_token_ids=list(range(4, 12))) for _ in range(4)])
    assert loop.drafter.model.rows == read
    assert accepted(run(loop, [asked(ignore_eos=True)])) > 90


def test_weak_lookup_nodes_do_not_price_out_a_good_draft():
    """With few cheap rows, the best fixed tree is a short chain. Lookup offers more nodes with every request."""
    options = {"knee": 3, "habit": 0.0, "blur": 0.4, "draft_cost": 0.14}
    chain = {"speculative_num_steps": 2, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": 3}
    requests = workload(6, length=100)
    fixed = in_turn(fake_engine("STANDALONE", speculative_adaptive=False, **options, **chain), requests)
    assert in_turn(fake_engine("STANDALONE", **options), requests) < fixed


def test_reading_a_backlog_over_several_steps_does_not_pause_lookup():
    loop = fake_engine("STANDALONE", draft_cost=0.3, blur=0.2, habit=0.0, knee=3)
    read = loop.drafter.model.rows
    loop.add(request(random.Random(0).choices(range(12), k=200), max_new_tokens=160, ignore_eos=True))
    for _ in range(40):
        loop.step()
    assert loop.drafter.model.rows - read > 200


def test_an_idle_head_seldom_computes_its_states_and_comes_back(monkeypatch):
    def counting(step, batches):
        states.append(len(step.output_rows))
        return forward(step, batches)

    loop = fake_engine("EAGLE", draft_cost=0.1, habit=0.0)
    states = []
    forward = loop.drafter.model.forward
    monkeypatch.setattr(loop.drafter.model, "forward", counting)
    with monkeypatch.context() as patch:
        patch.setattr(Forecast, "gain", lambda *_: 0.0)
        while_idle = seconds(loop, workload(1))
    assert sum(map(bool, states)) < len(states) / 2
    assert seconds(loop, workload(1, seed=1)) < 0.7 * while_idle


def test_a_search_that_costs_more_than_it_finds_is_skipped(monkeypatch):
    def slowly(drafter, round_):
        loop.clock.now += 0.015 * len(round_.trees)
        propose(drafter, round_)

    propose = RecyclingDrafter.propose
    requests = workload(16, length=100)
    plain = seconds(fake_engine(tokens=20_000, habit=0.0, knee=8), requests)
    loop = fake_engine("NGRAM", tokens=20_000, habit=0.0, knee=8)
    monkeypatch.setattr(RecyclingDrafter, "propose", slowly)
    assert plain / seconds(loop, requests) > 0.97


def test_noise_does_not_bend_the_cost_curve():
    curve = CostCurve({1: 1.0, 8: 1.2, 16: 2.0})
    rng = random.Random(0)
    for _ in range(20_000):
        curve.observe(1, 0, 0, rng.lognormvariate(0, 0.2))
    assert curve.seconds(16) / curve.seconds(1) == pytest.approx(2.0, rel=0.1)
    assert curve.seconds(16) == pytest.approx(2.0, rel=0.2)


def test_an_idle_draft_reads_no_prompts_and_comes_back_when_the_load_drops():
    loop = fake_engine("STANDALONE", tokens=20_000, knee=8, draft_cost=0.1, habit=0.0)
    read = loop.drafter.model.rows
    run(loop, workload(40, length=50))
    assert loop.drafter.model.rows - read < 40 * 10
    assert accepted(run(loop, workload(1, seed=1))) > 100


def test_a_drafter_that_was_useless_is_tried_again():
    loop = fake_engine("STANDALONE", draft_cost=0.3, **USELESS)
    run(loop, workload(1, length=400))
    useless = seconds(loop, workload(1, length=400, seed=1))
    loop.drafter.model.blur = 0.0
    run(loop, workload(1, length=1500, seed=2))
    assert seconds(loop, workload(1, length=400, seed=3)) < 0.7 * useless


def test_a_good_draft_reads_a_long_prompt_even_for_a_short_answer():
    loop = fake_engine("STANDALONE", draft_cost=0.1, habit=0.0)
    run(loop, workload(1))
    (answer,) = run(loop, [request(random.Random(0).choices(range(12), k=900), max_new_tokens=48, ignore_eos=True)])
    assert answer.last.speculation.verify_count < 20


def test_a_long_exact_match_needs_few_draft_passes():
    (asked,) = workload(1)
    (plain,) = run(fake_engine(habit=0.0), [asked])
    asked.prediction = plain.tokens
    loop = fake_engine("STANDALONE", habit=0.0, draft_cost=0.15)
    read = loop.drafter.model.rows
    (answer,) = run(loop, [asked])
    assert answer == plain
    assert answer.last.speculation.verify_count < 20
    assert loop.drafter.model.rows - read < 100


def test_the_shape_flags_are_upper_bounds():
    loop = fake_engine("STANDALONE", blur=0.0, speculative_num_steps=2, speculative_num_draft_tokens=4)
    stats = run(loop, workload(1))[0].last.speculation
    assert len(stats.histogram) == 3
    assert stats.proposed <= 3 * stats.verify_count


def test_without_the_planner_the_shape_is_used_whatever_it_costs():
    loop = fake_engine("STANDALONE", draft_cost=5.0, speculative_adaptive=False, speculative_num_draft_tokens=6)
    stats = run(loop, workload(1))[0].last.speculation
    assert stats.proposed >= 5 * (stats.verify_count - 2)
