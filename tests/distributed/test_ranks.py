"""Real processes on gloo, with this one as rank 0. The answers must be those of a single rank, bit for bit."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tercel.backends.topology import allowed_cpus, read_cores
from tercel.core.config import EngineConfig
from tercel.core.errors import InvariantError, LoadError, RequestError
from tercel.distributed.layout import RankCounts
from tercel.engine.ranks import _start_rank
from tests.support.running import Answer, accepted, request, run, start
from tests.support.tiny import write_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def ranks(model, **flags):
    return contextlib.closing(start(model, **{"threads": 1, "chunked_prefill_size": 16, **flags}))


def ask(rid, rank, length=10, tokens=20, **sampling):
    prompt = (random.Random(rid).choices(range(96), k=5) * 40)[:length]
    entry = request(prompt, rid, max_new_tokens=tokens, sampling_seed=1, **sampling)
    entry.dp_rank = rank
    return entry


def serve(group, arrivals):
    """`arrivals` pairs each request with the step at which it comes."""
    answers = {entry.rid: Answer() for _, entry in arrivals}
    steps = 0
    while group.busy or steps <= max(when for when, _ in arrivals):
        for when, entry in arrivals:
            if when == steps:
                group.add(entry)
        for delta in group.step():
            answers[delta.rid].extend(delta)
        steps += 1
    assert group.load().held_tokens == 0
    return list(answers.values())


@pytest.mark.skipif(len(read_cores(allowed_cpus())) < 2, reason="needs two cores")
def test_a_rank_has_cores_of_its_own_and_the_caller_keeps_all(tmp_path):
    here = psutil.Process()
    allowed = set(here.cpu_affinity())
    earlier = set(here.children())
    with ranks(write_model(tmp_path), tp_size=2):
        (second,) = set(here.children()) - earlier
        assert set(second.cpu_affinity()) < allowed
        assert set(here.cpu_affinity()) == allowed


def on_one_rank(model, arrivals, **flags):
    for _, entry in arrivals:
        entry.dp_rank = None
    return run(start(model, speculative_algorithm="NONE", **flags), [entry for _, entry in arrivals])


def loads(last):
    return {
        "idle ranks": [(0, ask("a", last))],
        "uneven ranks": [*((0, ask(f"b{index}", 0, temperature=1.0)) for index in range(3)), (0, ask("c", last, 3, 5))],
        "prefill beside verify": [(0, ask("d", 0, tokens=30)), (2, ask("e", last, length=90, prompt_start=40))],
    }


@pytest.mark.parametrize(
    ("drafter", "tp_size", "attn_dp_size"),
    [
        ("lookup", 2, 2),
        ("dense head", 2, 2),
        ("model with experts", 2, 2),
        ("lookup", 4, 4),
        ("head with experts", 4, 4),
        ("dense head", 4, 2),
        ("model with experts", 4, 2),
    ],
)
def test_every_load_gives_the_answers_of_one_rank(target, drafts, drafter, tp_size, attn_dp_size):
    with ranks(target, tp_size=tp_size, attn_dp_size=attn_dp_size, ep_size=tp_size, **drafts[drafter]) as group:
        for name, arrivals in loads(attn_dp_size - 1).items():
            answers = serve(group, arrivals)
            assert [answer.last.dp_rank for answer in answers] == [entry.dp_rank for _, entry in arrivals]
            assert answers == on_one_rank(target, arrivals), name
        assert group.load().accepted_drafts > 0


def test_draft_extend_runs_on_every_rank(target, drafts):
    with ranks(target, enable_dp_attention=True, dp_size=2, **drafts["head with experts"]) as group:
        for arrivals in loads(1).values():
            assert serve(group, arrivals) == on_one_rank(target, arrivals)
        assert all(load.accepted_drafts for load in group.load().ranks)


def test_tensor_parallel_bits_are_those_of_one_rank(tmp_path):
    model = write_model(tmp_path, "llama", attention_bias=True, mlp_bias=True, intermediate_size=81)
    arrivals = [(0, ask("a", 0, length=40)), (1, ask("b", 0, temperature=0.8))]
    flags = {"speculative_draft_model_path": str(model), "speculative_adaptive": False}
    with ranks(model, tp_size=2, **flags) as group:
        answers = serve(group, arrivals)
    assert accepted(answers) > 10
    assert answers == on_one_rank(model, arrivals)


def test_quantised_shards_give_the_same_answer_with_and_without_speculation(tmp_path):
    """The model has a window group too, whose paths the follower commits from the leader's page tables."""
    model = write_model(tmp_path, "qwen2", use_sliding_window=True, sliding_window=6, max_window_layers=1)
    drafted = ask("a", 0)
    plain = ask("a", 0)
    plain.speculate = False
    plain.cache_salt = "cold"
    flags = {"speculative_draft_model_path": str(model), "speculative_adaptive": False}
    with ranks(model, tp_size=2, quantization="int8", **flags) as group:
        answers = serve(group, [(0, drafted)])
        assert answers == serve(group, [(0, plain)])
    assert accepted(answers) > 5


def test_requests_follow_the_cache_and_the_load_and_an_idle_group_sleeps(target):
    with ranks(target, attn_dp_size=2, speculative_draft_model_path=str(target), dist_timeout=8.0) as group:
        assert group.info.numerics_fingerprint == start(target).info.numerics_fingerprint
        assert not Path(group._processes.address).parent.exists()  # a killed engine could not remove it
        spread = serve(group, [(0, ask(name, None, length=70)) for name in "ab"])
        assert {answer.last.dp_rank for answer in spread} == {0, 1}
        for name, first in zip("ab", spread, strict=True):
            (again,) = serve(group, [(0, ask(name, None, length=70))])
            assert (again.last.dp_rank, again.last.cached_tokens) == (first.last.dp_rank, 64)
        with pytest.raises(RequestError, match="routed_dp_rank must be from 0 to 1"):
            group.add(ask("c", 2))

        group.add(ask("d", 1, tokens=200))
        group.step()
        group.abort("d")
        assert [delta.finish.reason for delta in group.step()] == ["abort"]
        assert group.flush_cache()
        assert group.load().evictable_tokens == 0

        (other,) = (psutil.Process(child.pid) for child in group._processes.children.values())
        busy = sum(other.cpu_times()[:2])
        time.sleep(1)
        assert sum(other.cpu_times()[:2]) - busy < 0.2
    assert not other.is_running()


def test_granite_on_two_ranks():
    with ranks(GRANITE, attn_dp_size=2, speculative_adaptive=False, chunked_prefill_size=512) as group:
        texts = ("one two three four " * 6, "The capital of France is")
        arrivals = [(0, request(group.tokenizer.encode(text), text, max_new_tokens=12)) for text in texts]
        answers = serve(group, arrivals)
        (other,) = group._processes.children.values()
        # Its 1.33 billion weights take 2.67 GB on one rank, and 2.42 GB of them are experts.
        assert psutil.Process(other.pid).memory_info().rss < 2.0e9
    assert accepted(answers) > 0
    assert "Paris" in answers[1].text
    assert answers == on_one_rank(GRANITE, arrivals)


@pytest.mark.parametrize("difference", ["--return-original-logprob", "draft's shape"])
def test_machines_that_differ_refuse_to_run_together(target, drafts, tmp_path, difference):
    ours = drafts["dense head"]
    theirs = drafts["head with experts"] if difference == "draft's shape" else ours | {"return_original_logprob": True}

    def start_rank(rank, flags):
        config = EngineConfig(str(target), attn_dp_size=2, max_total_tokens=256, threads=1, **flags)
        with pytest.raises(LoadError, match=f"ranks 0 and 1 differ in their {difference}"):
            _start_rank(config, rank, str(tmp_path / "rendezvous"), lambda: None, progress=False)

    with ThreadPoolExecutor() as pool:
        list(pool.map(start_rank, (0, 1), (ours, theirs)))


def test_counts_cannot_be_built_with_fewer_entries_than_ranks():
    with pytest.raises(InvariantError, match=r"needs 2 counts, not \[5\]"):
        RankCounts((5,), ranks=2)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"tp_size": 3, "attn_dp_size": 2}, "must divide --tp-size 3"),
        ({"attn_dp_size": 2, "ep_size": 1}, "--ep-size must equal"),
        ({"attn_dp_size": 2, "dp_size": 2}, "--dp-size excludes"),
        ({"tp_size": 2, "nnodes": 2}, "needs --dist-init-addr"),
    ],
)
def test_impossible_layouts_are_named(flags, cause):
    with pytest.raises(LoadError, match=cause):
        EngineConfig("model", **flags)
