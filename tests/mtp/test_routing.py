"""Real servers behind Tercel's router, and what they would tell Dynamo."""

import pytest

from tercel.fleet.dynamo.agreement import has_bigram_keys
from tests.fleet.test_routing import placed, wait_until_indexed
from tests.mtp.checkpoints import pattern
from tests.support.fleet import EVENTS, route, serve_all
from tests.support.running import start

pytestmark = pytest.mark.mtp


def test_dynamo_is_told_enable_eagle_exactly_while_the_draft_is_used(trained):
    assert has_bigram_keys(start(trained.folder, **trained.flags).info)
    assert not has_bigram_keys(start(trained.folder, speculative_algorithm="NGRAM").info)


@pytest.mark.parametrize(("case", "algorithm"), [("deepseek", "NEXTN"), ("gemma", "FROZEN_KV_MTP")])
def test_the_router_predicts_the_cache_hits_of_such_workers(pairs, case, algorithm):
    pair = pairs(case, trained=True)
    draft = ("--speculative-draft-model-path", pair.assistant_folder) if pair.flags else ()
    flags = (*EVENTS, "--threads", 1, "--max-total-tokens", 1024, "--speculative-algorithm", "EAGLE", *draft)
    with serve_all(flags, flags, model=pair.folder) as workers, route([worker.url for worker in workers]) as router:
        assert workers[0].http.get("/server_info").json()["speculative_algorithm"] == algorithm
        for first in range(3):
            home, overlap, cached = placed(router, pattern(first, 65), max_tokens=4)
            assert (overlap, cached) == (0, 0)
            for worker in workers:
                wait_until_indexed(router, worker)
            # The fourth page ends in a pair whose second token differs.
            assert placed(router, [*pattern(first, 64), 95, 95]) == (home, 48, 48)
            assert placed(router, [*pattern(first, 65), 95]) == (home, 64, 64)
