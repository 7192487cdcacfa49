"""The GPU's planner on a simulated clock, with costs like those of an 8B model and its head."""

import random

import pytest

from tercel.core.algorithms import ALGORITHMS
from tercel.core.config import EngineConfig
from tercel.drafting.buckets import BucketPlanner, list_buckets, measure_bucket_costs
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
        return planner.choose(requests, requests * context, draft_slots=64, drafting=requests, host_trees=[])

    planned = tokens_per_second(choose, requests, context, acceptance, planner.observe)
    fixed = {
        bucket.size.rows: tokens_per_second(lambda bucket=bucket: bucket, requests, context, acceptance)
        for bucket in BUCKETS
        if bucket.requests == requests
    }
    assert planned > 0.92 * max(fixed.values())
    assert planned > 0.95 * fixed[1]
