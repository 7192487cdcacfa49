"""A tiny trained hybrid in a whole engine, on the native kernels. Every answer has the bits of plain decoding."""

import numpy as np
import pytest

from tests.support.heads import write_head
from tests.support.hybrid import synthetic_text, trained_hybrid, write_hybrid
from tests.support.running import accepted, request, run, start, step, watch_drafts
from tests.support.tiny import write_model

TREES = {"speculative_adaptive": False, "speculative_num_draft_tokens": 24, "speculative_eagle_topk": 4}
DRAFTERS = ("NEXTN", "adaptive NEXTN", "NGRAM", "EAGLE", "EAGLE3", "hybrid draft", "dense draft")


@pytest.fixture(scope="module")
def model():
    return trained_hybrid().folder


@pytest.fixture(scope="module")
def plain(model):
    """Answers requests one at a time, cold and with no drafts."""
    loop = start(model, speculative_algorithm="NONE", disable_radix_cache=True, chunked_prefill_size=-1, threads=1)
    return lambda *requests: [run(loop, [entry])[0] for entry in requests]


@pytest.fixture(scope="module")
def drafters(model, tmp_path_factory):
    """Flags for each drafter. The heads and the dense draft are random, but wide trees over 96 tokens still hit."""
    wide = {"speculative_adaptive": False, "speculative_num_draft_tokens": 64, "speculative_eagle_topk": 16}
    folders = {
        "EAGLE": write_head(tmp_path_factory.mktemp("eagle"), model, "EAGLE"),
        "EAGLE3": write_head(
            tmp_path_factory.mktemp("eagle3"), model, eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
        ),
        "dense draft": write_model(tmp_path_factory.mktemp("dense")),
    }
    flags = {name: wide | {"speculative_draft_model_path": str(folder)} for name, folder in folders.items()}
    standalone = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(model)}
    lookup = {"speculative_algorithm": "NGRAM"}
    return flags | {"NEXTN": TREES, "adaptive NEXTN": {}, "NGRAM": TREES | lookup, "hybrid draft": TREES | standalone}


def ask(prompt, rid="r", tokens=40, **options):
    return request(prompt, rid, max_new_tokens=tokens, sampling_seed=3, **options)


def mixed_requests():
    shared = synthetic_text(0, 70)
    return [
        ask(shared + synthetic_text(1, 30), "greedy"),
        ask(shared + synthetic_text(2, 9), "sampled", temperature=0.9),
        ask(synthetic_text(3, 2), "shorter than the convolution"),
        ask(synthetic_text(4, 50), "scored", tokens=12, prompt_start=20),
    ]


def snapshot_after(loop, tokens):
    """The cached state after the last whole page of these tokens."""
    pool = loop.scheduler.pool
    store = loop.runner.target.store
    group = store.states.group
    lease = pool.open(tokens, len(tokens), "")
    state = np.empty(store.shape.groups[group].bytes_per_state // 4, np.float32)
    store.states.export_state(lease.states[group].snapshots[lease.length], state)
    position = lease.length
    pool.close(lease)
    return position, state


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_every_drafter_gives_the_plain_answers_in_a_batch_cold_and_cached(model, drafters, plain, drafter):
    loop = start(model, chunked_prefill_size=23, **drafters[drafter])
    requests = mixed_requests()
    expected = plain(*requests)
    cold = run(loop, requests)
    cached = run(loop, requests)
    assert cold == cached == expected
    assert [answer.last.cached_tokens for answer in cached] == [96, 64, 0, 16]
    assert accepted(cold) > 5 or drafter == "adaptive NEXTN"  # whose trees depend on the clock


@pytest.mark.parametrize(
    ("chunk", "page_size", "threads"), [(1, 16, 1), (7, 1, 2), (64, 5, 3), (-1, 64, 2), (64, 16, 128)]
)
def test_chunks_pages_and_threads_change_no_bit(model, plain, chunk, page_size, threads):
    loop = start(model, chunked_prefill_size=chunk, page_size=page_size, threads=threads, **TREES)
    requests = mixed_requests()
    assert run(loop, requests) == run(loop, requests) == plain(*requests)


@pytest.mark.parametrize(
    "flags", [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"quantization": "int8"}, {"quantization": "int4"}], ids=str
)
def test_experts_give_the_plain_answers_in_every_weight_format(tmp_path, flags):
    folder = write_hybrid(tmp_path, moe=True, wrapped=True).folder
    flags = flags | {"disable_weight_cache": True}
    drafted = start(
        folder, speculative_algorithm="STANDALONE", speculative_draft_model_path=str(folder), **TREES, **flags
    )
    answers = run(drafted, mixed_requests())
    assert answers == run(start(folder, speculative_algorithm="NONE", **flags), mixed_requests())
    assert accepted(answers) > 20


def test_a_hybrid_drafts_for_a_dense_model_as_it_would_read_each_path_alone(model, tmp_path):
    """A wrong draft never changes the answer, so the draft's own logits are compared, after a cache hit too."""
    draft = {"speculative_draft_model_path": str(model), "speculative_draft_model_quantization": "unquant"}
    loop = start(write_model(tmp_path), speculative_algorithm="STANDALONE", **draft, **TREES)
    rows = []
    watch_drafts(loop.runner.speculator.drafters[-1], lambda text, logits: rows.append((text, logits)))
    for _ in range(2):
        (answer,) = run(loop, [ask(synthetic_text(0, 45), tokens=8)])
    assert answer.last.cached_tokens == 32
    assert len(rows) > 100
    for text, logits in rows[::13]:
        np.testing.assert_allclose(logits, trained_hybrid().logits(list(text))[-1], atol=0.01)


# Faults that users of other servers have reported.


def test_mtp_with_the_prefix_cache_never_restores_a_state_from_beyond_the_hit(model, plain):
    loop = start(model, **TREES)
    prompt = synthetic_text(0, 60)
    (first,) = run(loop, [ask(prompt, tokens=60)])
    assert first.last.speculation.accepted > 20
    text = prompt + first.tokens
    # Each leaves the text at another place: around the page edges, and inside accepted paths.
    for length in (47, 48, 49, 50, 64, 65, 97, 111, 112, 113, 114, 120):
        entry = ask([*text[:length], 0, 1], tokens=8)
        (answer,) = run(loop, [entry])
        assert [answer] == plain(entry)
        assert 32 <= answer.last.cached_tokens < length


def test_a_step_with_no_drafts_after_one_that_accepted_some_reads_the_new_state(model, plain):
    loop = start(model, **TREES)
    entry = ask(synthetic_text(0, 20), tokens=80)
    loop.add(entry)
    answers = {}
    plain_steps = 0
    while loop.busy:
        before = loop.runner.totals.accepted
        step(loop, answers)
        entry.speculate = loop.runner.totals.accepted == before
        plain_steps += not entry.speculate
    assert plain_steps > 8
    assert [answers["r"]] == plain(entry)


def test_a_snapshot_that_is_taken_beside_decoding_requests_is_written(model, plain):
    loop = start(model, chunked_prefill_size=40, **TREES)
    answers = {}
    loop.add(ask(synthetic_text(0, 10), "decoding", tokens=200))
    step(loop, answers)
    late = ask(synthetic_text(1, 150), "late", tokens=1)
    loop.add(late)
    while "late" not in answers:
        step(loop, answers)
    assert answers["decoding"].finish is None
    followers = [ask(late.prompt, "same"), ask([*late.prompt[:135], 0, 1], "edited")]
    loop.abort("decoding")
    step(loop, answers)
    resumed = run(loop, followers)
    assert [answer.last.cached_tokens for answer in resumed] == [144, 128]
    assert resumed == plain(*followers)


@pytest.mark.parametrize("states", [3, 12])
def test_eviction_and_retraction_under_mtp_change_no_answer(model, plain, states):
    pressure = {"max_total_tokens": 192, "max_mamba_cache_size": states, "schedule_conservativeness": 0.0}
    loop = start(model, **pressure, **TREES)
    requests = [ask(synthetic_text(rid % 3, 20 + 5 * rid), rid, tokens=90, temperature=0.5) for rid in range(6)]
    assert run(loop, requests) == plain(*requests)
    load = loop.load()
    assert min(load.evicted_tokens, load.accepted_drafts) > 100
    assert load.retractions or states == 3  # three states let too few requests run


@pytest.mark.parametrize(("length", "hit"), [(18, 16), (100, 96), (499, 496)])
def test_a_short_prompt_gets_a_hit_up_to_its_last_page_under_mtp(model, length, hit):
    loop = start(model)
    entry = ask(synthetic_text(0, length), tokens=20)
    assert [run(loop, [entry])[0].last.cached_tokens for _ in range(2)] == [0, hit]


@pytest.mark.parametrize(("kept", "first_hit"), [(1485, 1472), (1400, 1360), (900, 464)])
def test_an_edited_history_is_not_read_again_from_its_start(model, plain, kept, first_hit):
    loop = start(model, max_total_tokens=8192)
    history = synthetic_text(0, 1500)
    run(loop, [ask(history, tokens=4)])
    edits = [ask([*history[:kept], token, token, token], tokens=4) for token in (0, 1)]
    answers = [run(loop, [entry])[0] for entry in edits]
    assert [answer.last.cached_tokens for answer in answers] == [first_hit, (kept - 1) // 16 * 16]
    assert answers == plain(*edits)


@pytest.mark.parametrize("drafter", ["NEXTN", "NGRAM", "hybrid draft"])
def test_the_state_that_speculation_commits_is_that_of_plain_decoding_and_of_a_prefill(model, drafters, drafter):
    entry = ask(synthetic_text(0, 40), tokens=98)
    within_a_page = drafters[drafter] | {"speculative_num_steps": 5}  # a longer path could skip the last snapshot
    loops = [start(model, **within_a_page), start(model, speculative_algorithm="NONE")]
    drafted, undrafted = (run(loop, [entry])[0] for loop in loops)
    assert drafted.last.speculation.accepted > 20
    text = entry.prompt + undrafted.tokens
    loops.append(start(model, speculative_algorithm="NONE"))
    run(loops[-1], [ask(text, tokens=1)])
    positions, states = zip(*(snapshot_after(loop, text) for loop in loops), strict=True)
    assert positions == (128, 128, 128)
    assert states[0].tobytes() == states[1].tobytes() == states[2].tobytes()
    assert np.count_nonzero(states[0]) == states[0].size
