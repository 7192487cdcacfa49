"""Hybrids behind the router and the real Dynamo, with prefill and decode apart, and on several ranks."""

import contextlib
import json
import shutil
import sys
from itertools import pairwise

import numpy as np
import pytest

from tercel.core.errors import LoadError
from tests.disaggregation.pair import ask, handed_off, serve, settle
from tests.disaggregation.test_hand_offs import counts, tapped, watch_rows
from tests.distributed import test_ranks
from tests.dynamo import test_routing
from tests.hybrids.test_same_answer import TREES
from tests.server.client import CHAT
from tests.support.dynamo import dynamo_fleet, with_end_token
from tests.support.fleet import EVENTS, cache_of, route, serve_all
from tests.support.hybrid import synthetic_text, trained_hybrid, write_hybrid
from tests.support.running import run, start, watch_drafts
from tests.support.server import wait_for
from tests.support.tiny import write_tokenizer

PROMPT = synthetic_text(0, 70)
SMALL = ("--threads", 1, "--max-total-tokens", 2048)
# As Qwen3.5's does, it opens the reasoning in the generation header, and leaves it out of earlier turns.
TEMPLATE = """
{%- for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}
{%- if add_generation_prompt %}[assistant]<think>{% endif %}"""


@pytest.fixture(scope="module")
def model():
    return trained_hybrid().folder


@pytest.fixture
def worker(model):
    with contextlib.ExitStack() as stack:

        def started(role, **flags):
            return stack.enter_context(contextlib.closing(start(model, disaggregation_mode=role, threads=1, **flags)))

        yield started


@pytest.mark.parametrize("radix", [True, False])
@pytest.mark.parametrize("algorithm", ["NEXTN", "STANDALONE"])
def test_a_hand_off_carries_the_states_of_the_target_and_of_a_hybrid_draft(worker, model, algorithm, radix):
    flags = TREES | {"speculative_algorithm": algorithm, "speculative_draft_model_path": str(model)}
    flags |= {"chunked_prefill_size": 24, "disable_radix_cache": not radix}
    prefill, decode, alone = (worker(role, **flags) for role in ("prefill", "decode", "null"))
    rows = watch_rows(decode.runner.target)
    draft_rows = watch_rows(decode.runner.speculator.drafters[-1].executor)
    drafts = {decode: [], alone: []}
    for loop, found in drafts.items():
        watch_drafts(loop.runner.speculator.drafters[-1], lambda text, logits, found=found: found.append(logits))

    answer = serve(decode, handed_off(prefill, ask(PROMPT)))
    assert answer == serve(alone, ask(PROMPT)) == serve(worker("null", speculative_algorithm="NONE"), ask(PROMPT))
    assert counts(answer) == (0, 64)
    assert rows[0] == len(PROMPT) - 64
    assert draft_rows[0] <= len(PROMPT) - 64 + 1
    assert np.array_equal(drafts[decode], drafts[alone])
    assert answer.last.speculation.accepted > 5
    settle(prefill, decode)


@pytest.mark.parametrize(("cut", "expected"), [(0, (32, 32)), (1, (32, 0))], ids=["whole", "cut"])
def test_a_fetch_that_ends_before_the_state_goes_back_to_the_workers_own_snapshot(worker, cut, expected):
    prefill, decode, plain = (worker(role) for role in ("prefill", "decode", "null"))
    run(decode, [ask(PROMPT[:40], max_new_tokens=1)])
    with tapped(handed_off(prefill, ask(PROMPT)), lambda answer: answer[: len(answer) - cut]) as (entry, _):
        answer = serve(decode, entry)
    assert (answer, counts(answer)) == (serve(plain, ask(PROMPT)), expected)
    settle(prefill, decode)


def test_a_hand_off_that_waits_holds_one_state(worker):
    prefill = worker("prefill", max_mamba_cache_size=8, disable_radix_cache=True)
    for rid in range(3):
        handed_off(prefill, ask(synthetic_text(rid, 70), rid))
    assert prefill.scheduler.pool.states[0].available == 5


def test_ranks_with_their_own_states_and_shared_experts_give_the_answers_of_one_rank(tmp_path):
    folder = write_hybrid(tmp_path, moe=True).folder
    wide = {"speculative_adaptive": False, "speculative_num_draft_tokens": 64, "speculative_eagle_topk": 16}
    with test_ranks.ranks(folder, attn_dp_size=2, **wide) as group:
        assert group.info.config.speculative_algorithm == "NEXTN"
        for name, arrivals in test_ranks.loads(1).items():
            cold = test_ranks.serve(group, arrivals)
            cached = test_ranks.serve(group, arrivals)
            assert cold == cached == test_ranks.on_one_rank(folder, arrivals), name
        assert cached[-1].last.cached_tokens == 32
        assert all(load.accepted_drafts for load in group.load().ranks)


def test_tensor_parallelism_is_refused_by_name(model):
    with pytest.raises(LoadError, match="tensor parallelism is not supported for Qwen3_5ForCausalLM"):
        start(model, tp_size=2, threads=1)


def test_the_router_sends_each_turn_to_the_snapshot_before_the_dropped_reasoning(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    write_tokenizer(folder, 96, first_letter=" ")
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    with (
        serve_all(*[(*EVENTS, *SMALL)] * 2, model=folder) as workers,
        route([each.url for each in workers]) as router,
    ):
        messages = []
        replies = []
        for turn in range(4):
            messages.append({"role": "user", "content": f"This is question number {turn}. " * 3})
            blocks = sum(cache_of(router, each.url)["blocks"] for each in workers)
            body = {"messages": messages, "max_tokens": 30, "temperature": 0}
            replies.append(router.http.post(CHAT, json=body).raise_for_status())
            messages.append({"role": "assistant", "content": "An answer, without its reasoning."})
            wait_for(lambda old=blocks: sum(cache_of(router, each.url)["blocks"] for each in workers) > old, "events")
        assert len({reply.headers["x-tercel-worker"] for reply in replies}) == 1
        for earlier, later in pairwise(replies):
            header_start = earlier.json()["usage"]["prompt_tokens"] - len("<think>")
            cached = later.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
            assert header_start - 32 < cached <= int(later.headers["x-tercel-overlap-tokens"]) < header_start


@pytest.mark.dynamo
@pytest.mark.skipif(sys.platform != "linux", reason="Dynamo has wheels for nothing else")
def test_dynamo_routes_repeats_to_the_worker_with_the_snapshot(model, tmp_path):
    with dynamo_fleet(*SMALL, model=with_end_token(model, tmp_path)) as fleet:
        assert [card["runtime_config"]["enable_eagle"] for card in fleet.cards()] == [True, True]
        shared = synthetic_text(0, 97)
        before = test_routing.stored_events(fleet)
        worker, _, _ = test_routing.route(fleet, [*shared, 0])
        test_routing.wait_for_events(fleet, before)
        repeats = [test_routing.route(fleet, [*shared, token]) for token in range(1, 9)]
        assert repeats == [(worker, pytest.approx(6 / 7), 96)] * 8
