"""The GPU's planner on a simulated clock, with costs like those of an 8B model and its head."""

import random
from statistics import harmonic_mean

import pytest

from tercel.core.algorithms import ALGORITHMS
from tercel.core.config import EngineConfig
from tercel.drafting.buckets import Backlog, BucketPlanner, Demand, list_buckets, measure_bucket_costs
from tercel.drafting.shape import DraftShape

SHAPE = DraftShape.from_config(EngineConfig("", max_running_requests=4))
BUCKETS = list_buckets(SHAPE, ALGORITHMS["EAGLE"], adaptive=True)
ROUNDS = 1000


def round_seconds(bucket, context):
    """Plain decoding reads 100,000 tokens of context in 20 ms, and each further row reads an eighth of them again."""
    weights = 0.006 + 0.00001 * bucket.rows + 0.0003 * bucket.size.passes
    return weights + bucket.requests * context * 2e-7 * (7 + bucket.size.rows) / 8


def accepted_path(size, acceptance, rng):
    """Nodes are numbered best first, and each deeper node of a path is about twice as far down that order."""
    path = []
    node = 1
    while len(path) < size.depth and node < size.rows and rng.random() < acceptance:
        path.append(node)
        node *= 2
    return path


def tokens_per_second(choose, requests, context, acceptance, observe=None):
    rng = random.Random(0)
    tokens = 0
    elapsed = 0.0
    for _ in range(ROUNDS):
        bucket = choose()
        paths = [accepted_path(bucket.size, acceptance, rng) for _ in range(requests)]
        seconds = round_seconds(bucket, context) * rng.lognormvariate(0, 0.03)
        if observe:
            observe(bucket, requests * context, seconds, paths if bucket.size.passes else [])
        tokens += requests + sum(map(len, paths))
        elapsed += seconds
    return tokens / elapsed


@pytest.mark.parametrize("acceptance", [0.05, 0.5, 0.85])
@pytest.mark.parametrize("context", [100, 100_000])
@pytest.mark.parametrize("requests", [1, 4])
def test_the_planner_comes_near_the_best_bucket_at_any_context(requests, context, acceptance):
    planner = BucketPlanner(BUCKETS, measure_bucket_costs(BUCKETS, round_seconds, context=4096), adaptive=True)

    def choose():
        return planner.choose(Demand(requests, requests * context, draft_slots=64, drafting=requests))

    planned = tokens_per_second(choose, requests, context, acceptance, planner.observe)
    fixed = {
        bucket.size.rows: tokens_per_second(lambda bucket=bucket: bucket, requests, context, acceptance)
        for bucket in BUCKETS
        if bucket.requests == requests
    }
    assert planned > 0.92 * max(fixed.values())
    assert planned > 0.95 * fixed[1]


def with_a_lazy_draft(acceptance_at, prompt, answers, answer_tokens=200):
    """Serve answers in turn with a 1B draft for an 8B model. Return each answer's speed-up over plain decoding."""

    def seconds(bucket, context):
        draft_passes = bucket.size.passes + bool(bucket.size.passes)  # one more reads the accepted path
        return round_seconds(bucket, context) + 0.0008 * draft_passes

    planner = BucketPlanner(BUCKETS, measure_bucket_costs(BUCKETS, seconds, context=4096), adaptive=True)
    plain = answer_tokens * seconds(min(BUCKETS), prompt)
    rng = random.Random(0)
    speed_ups = []
    for answer in range(answers):
        unread = prompt
        tokens = 0
        elapsed = 0.0
        while tokens < answer_tokens:
            demand = Demand(1, prompt, draft_slots=64, drafting=0)
            backlog = Backlog(1, 0.01 + 1e-5 * unread, tokens_left=answer_tokens - tokens)
            if unread and planner.should_read(demand, backlog):
                planner.note_reading(backlog.seconds)
                elapsed += backlog.seconds
                unread = 0
            bucket = planner.choose(demand._replace(drafting=int(not unread)))
            path = accepted_path(bucket.size, acceptance_at(answer), rng)
            planner.observe(bucket, prompt, seconds(bucket, prompt), [path] if bucket.size.passes else [])
            elapsed += seconds(bucket, prompt)
            tokens += 1 + len(path)
            unread += not bucket.size.passes
        speed_ups.append(plain * tokens / answer_tokens / elapsed)
    return speed_ups


@pytest.mark.parametrize("prompt", [100, 30_000])
def test_a_useless_standalone_draft_stays_idle(prompt):
    assert harmonic_mean(with_a_lazy_draft(lambda answer: 0.0, prompt, answers=40)[1:]) > 0.985


def test_an_idle_draft_wakes_once_it_would_pay():
    speed_ups = with_a_lazy_draft(lambda answer: 0.85 * (answer >= 10), prompt=500, answers=40)
    assert harmonic_mean(speed_ups[1:10]) > 0.985
    always_good = with_a_lazy_draft(lambda answer: 0.85, prompt=500, answers=20)
    assert harmonic_mean(speed_ups[20:]) > 0.95 * harmonic_mean(always_good) > 1.25


def test_a_long_prompt_is_not_read_for_a_short_answer():
    assert harmonic_mean(with_a_lazy_draft(lambda answer: 0.85, 100_000, answers=20, answer_tokens=8)) > 0.985
