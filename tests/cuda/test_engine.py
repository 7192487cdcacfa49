"""Whole tiny models through the kernels, the padded graphs and the overlapped loop.

In the interpreter, a graph is a `Rehearsal`: it fails on any wait for the host, and on any changed launch or address.
"""

import itertools
import os
import shutil
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders

from tercel.backends import gpu_environment
from tercel.core.algorithms import ALGORITHMS
from tercel.core.config import EngineConfig
from tercel.core.errors import InvariantError, LoadError
from tercel.core.request import GrammarSpec
from tercel.debug.registry import REVERTS
from tercel.debug.reverts import apply
from tercel.drafting import shape
from tercel.drafting.buckets import list_buckets
from tercel.sampling.grammar_state import GrammarState
from tests.cuda.twins import assert_near_twin, on_twin
from tests.disaggregation import pair
from tests.support.heads import write_head
from tests.support.running import accepted, request, run, start, step, watch_drafts
from tests.support.tiny import write_model

SIZES = {"vocab_size": 12, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TREE = {
    "speculative_adaptive": False,
    "speculative_num_steps": 3,
    "speculative_eagle_topk": 2,
    "speculative_num_draft_tokens": 5,
}
PENALTIES = {"frequency_penalty": 0.5, "repetition_penalty": 1.3, "logit_bias": {4: 1.0}}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """A model with two cache groups: its first layer keeps every token, and its second a window."""
    window = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    return write_model(tmp_path_factory.mktemp("target"), "qwen2", num_key_value_heads=1, **window, **SIZES)


@pytest.fixture(scope="module")
def on_device(device, target):
    def on_device(draft=None, model=target, **flags):
        flags = {"page_size": 4, "max_running_requests": 4, "chunked_prefill_size": 16, **flags}
        return start(model, device="cuda", speculative_draft_model_path=draft and str(draft), **flags)

    return on_device


@pytest.fixture(scope="module")
def plain(on_device):
    return run(on_device(speculative_algorithm="NONE", disable_overlap_schedule=True), asked())


def asked():
    """Three requests are padded to four."""
    return [
        request([1, 2, 3] * 7, "chunked", max_new_tokens=9, prompt_start=14),
        request([5], "penalised", max_new_tokens=10, temperature=0.7, sampling_seed=3, top_k=8, **PENALTIES),
        request([7, 8], "stopped", max_new_tokens=9, temperature=30.0, sampling_seed=2, stop_token_ids=[0, 1, 2]),
    ]


def test_plain_decoding_matches_the_torch_backend(plain, target):
    assert_near_twin(plain, on_twin(target, asked()))
    assert {answer.finish.reason for answer in plain} == {"length", "stop"}


def test_layers_without_rotation_match_the_torch_backend(on_device, tmp_path):
    folder = write_model(tmp_path, "smollm3", no_rope_layers=[0, 1], **SIZES)
    entry = [request([1, 2, 3, 4, 5], max_new_tokens=2, prompt_start=0)]
    assert_near_twin(run(on_device(model=folder, speculative_algorithm="NONE"), entry), on_twin(folder, entry))


def test_eagle3_gives_the_same_bits_while_windows_slide_under_a_round_in_flight(on_device, plain, target, tmp_path):
    loop = on_device(write_head(tmp_path, target, draft_vocab_size=10, seed=3), **TREE)
    planner = loop.runner.planner
    planner.observe = mock.Mock(wraps=planner.observe)
    answers = {}
    slid_in_flight = set()
    for entry in asked():
        loop.add(entry)
    while loop.busy:
        step(loop, answers)
        slid_in_flight |= {seq.lease.tables[1].first for seq in loop.scheduler.running if seq.in_flight}
    assert [answers[entry.rid] for entry in asked()] == plain
    assert accepted(answers.values()) > 1
    assert len(slid_in_flight) > 2
    paths = [path for call in planner.observe.call_args_list for path in call.args[-1]]
    assert sum(path != list(range(1, len(path) + 1)) for path in paths) > 2  # their KV had to move, in both groups
    assert loop.load().held_tokens == 0


@pytest.mark.parametrize("algorithm", ["EAGLE", "EAGLE3", "STANDALONE"])
def test_the_drafts_logits_are_those_of_the_torch_backend(on_device, target, tmp_path, algorithm):
    """A wrong draft never shows in the answer."""
    draft = target if algorithm == "STANDALONE" else write_head(tmp_path, target, algorithm)
    chunk = 8 if algorithm == "STANDALONE" else 4  # or it would start to draft later than its twin
    flags = TREE | {"speculative_draft_model_quantization": "unquant", "chunked_prefill_size": chunk}
    entry = request([5, 2, 3, 1, 7, 7], max_new_tokens=6)
    ours = []
    theirs = []
    loop = on_device(draft, disable_cuda_graph=True, **flags)
    draft_model = loop.runner.round.drafter.model
    project = draft_model.project
    draft_model.project = lambda hidden: ours.append(project(hidden)) or ours[-1]
    twin = start(target, device="torch", speculative_draft_model_path=str(draft), **flags)
    watch_drafts(twin.runner.speculator.drafters[-1], lambda text, row: theirs.append(row))
    assert_near_twin(run(loop, [entry]), run(twin, [entry]))
    gaps = np.abs(torch.cat(ours).cpu().numpy()[:, None] - theirs).max(2).min(0)
    assert len(gaps) > 5
    assert gaps.max() < 0.01


def test_a_draft_model_gives_the_same_bits_under_pressure(on_device, plain, target):
    loop = on_device(target, max_total_tokens=32, schedule_conservativeness=0.0, **TREE)
    answers = run(loop, asked()[1::-1])
    assert answers == plain[1::-1]
    assert accepted(answers) > 0
    assert loop.load().retractions > 0


def test_a_lazy_draft_marks_only_the_pages_that_it_wrote(on_device, tmp_path):
    """The second answer's pages are swapped for the first's, which the draft never read, under a round in flight."""
    model = write_model(tmp_path, num_key_value_heads=1, **SIZES | {"num_hidden_layers": 1})
    chain = {"speculative_num_steps": 1, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": 2}
    flags = {"speculative_draft_model_quantization": "unquant", "max_running_requests": 1, "page_size": 2}
    loop = on_device(model, model, **TREE | chain | flags)
    entry = request([1, 2], max_new_tokens=10)
    assert run(loop, [replace(entry, speculate=False)]) == run(loop, [entry])
    target_kv, draft_kv = (store.kv_stores[group].slots for group, store in enumerate(loop.runner.stores))
    written = [node.pages for node in loop.scheduler.pool.cache.tree if node.pages[1].written]
    assert len(written) > 1
    for own, drafts in written:  # the draft is the target, so their KV is equal
        assert torch.equal(
            target_kv.unflatten(2, (-1, 2))[:, :, own.number], draft_kv.unflatten(2, (-1, 2))[:, :, drafts.number]
        )


def test_the_next_step_is_launched_before_this_one_is_read_and_an_abort_harms_nobody(on_device, plain):
    loop = on_device(speculative_algorithm="NONE")
    answers = {}
    for entry in (asked()[1], request([3], "aborted", max_new_tokens=50)):
        loop.add(entry)
    for _ in range(3):
        step(loop, answers)
    assert all(seq.in_flight for seq in loop.scheduler.running)
    loop.abort("aborted")
    while loop.busy:
        step(loop, answers)
    assert (answers["penalised"], answers["aborted"].finish.reason) == (plain[1], "abort")
    assert loop.load().held_tokens == 0


def test_lookup_drafts_a_prediction_from_the_cache(on_device, plain):
    loop = on_device()
    entry = replace(asked()[0], prediction=plain[0].tokens)
    run(loop, [request(entry.prompt[:14], max_new_tokens=0)])
    (answer,) = run(loop, [entry])
    assert answer == plain[0]
    assert (answer.last.cached_tokens, accepted([answer]) > 3) == (12, True)


@pytest.mark.skipif(not find_spec("llguidance"), reason="needs llguidance")
def test_a_grammar_masks_every_node(on_device, tmp_path, monkeypatch):
    folder = write_model(tmp_path, num_key_value_heads=1, eos_token_id=11, **SIZES)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    entry = request([1], max_new_tokens=12, grammar=GrammarSpec("regex", "[ab]cdef[gh]ij"))
    loop = on_device(model=folder)
    answers = run(loop, [entry])
    assert_near_twin(answers, on_twin(folder, [entry]))
    assert (len(answers[0].text), accepted(answers) > 2) == (8, True)

    # A tree ends before a node whose mask is late, here every second one.
    fork = GrammarState.fork
    is_ready = itertools.cycle([True, False])

    def fork_late(state):
        forked = fork(state)
        if not next(is_ready):
            forked.ready = lambda: False
        return forked

    monkeypatch.setattr(GrammarState, "fork", fork_late)
    (late,) = run(loop, [entry])
    assert late.tokens == answers[0].tokens
    assert 0 < accepted([late]) < accepted(answers)


def test_suppressed_tokens_are_never_sampled(on_device, tmp_path):
    folder = write_model(tmp_path, num_key_value_heads=1, **SIZES)
    (folder / "generation_config.json").write_text(f'{{"suppress_tokens": {list(range(10))}}}')
    entries = [request([1], "plain", max_new_tokens=2), request([2], "biased", max_new_tokens=2, logit_bias={4: 99})]
    answers = run(on_device(model=folder, speculative_algorithm="NONE"), entries)
    assert_near_twin(answers, on_twin(folder, entries))
    assert {token for answer in answers for token in answer.tokens} <= {10, 11}


@pytest.mark.skipif(not find_spec("tercel.backends._native"), reason="needs an editable install")
@pytest.mark.parametrize("attn_dp_size", [1, 2])
def test_two_ranks(device, on_device, tmp_path, monkeypatch, attn_dp_size):
    """In the interpreter, the tensors travel by gloo."""
    if device.count < 2:
        pytest.skip("needs two GPUs")
    from tests.distributed.test_ranks import serve

    if device.interpreted:
        monkeypatch.setattr("tercel.engine.ranks._MAIN_MODULE", "tests.support.interpreter")
    folder = write_model(tmp_path / "target", "qwen3_moe", mlp_only_layers=[0], **SIZES)
    head = write_head(tmp_path / "head", folder, num_experts=2)
    drafted = request([1, 2, 3], "drafted", max_new_tokens=3, prompt_start=0)
    plain = replace(drafted, rid="plain", speculate=False, dp_rank=attn_dp_size - 1)
    with closing(on_device(head, folder, tp_size=2, attn_dp_size=attn_dp_size, threads=1, **TREE)) as group:
        answers = serve(group, [(0, drafted), (1, plain)])
    assert answers[0] == answers[1]
    assert answers[0].last.speculation.proposed > 0
    assert_near_twin(answers[:1], on_twin(folder, [drafted]))


def test_kv_is_handed_from_a_prefill_worker_to_a_decode_worker(on_device, plain):
    entry = replace(asked()[0], sampling=replace(asked()[0].sampling, max_new_tokens=2))
    with (
        closing(on_device(speculative_algorithm="NONE", disaggregation_mode="prefill")) as prefill,
        closing(on_device(speculative_algorithm="NONE", disaggregation_mode="decode")) as decode,
    ):
        answer = pair.serve(decode, pair.handed_off(prefill, entry))
        pair.settle(prefill, decode)
    assert answer.last.transferred_tokens == 12
    assert (answer.prompt_logprobs, answer.logprobs) == (plain[0].prompt_logprobs, plain[0].logprobs[:2])


@pytest.mark.parametrize(
    ("visible", "share", "seen"),
    [(None, (0, 3, 1), "1,2,0"), (None, (2, 2), "2,3"), ("5,7,9", (1, 1), "7"), ("5", (1, 1), "")],
)
def test_each_process_has_its_own_gpu_first(monkeypatch, visible, share, seen):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert gpu_environment(*share) == {"CUDA_VISIBLE_DEVICES": seen}


@pytest.mark.parametrize("family", ["granitemoe", "qwen3"])
def test_other_families(on_device, tmp_path, family):
    folder = write_model(tmp_path, family, **SIZES)
    entry = request([1, 2, 3], max_new_tokens=2, prompt_start=0)
    assert_near_twin(run(on_device(model=folder, speculative_algorithm="NONE"), [entry]), on_twin(folder, [entry]))


def test_dummy_weights_need_no_checkpoint(on_device, tmp_path):
    (write_model(tmp_path, **SIZES) / "model.safetensors").unlink()
    loop = on_device(model=tmp_path, load_format="dummy", speculative_algorithm="NONE", max_total_tokens=None)
    (answer,) = run(loop, [request([1], max_new_tokens=2)])
    assert (len(answer.tokens), -3 < answer.logprobs[1].logprob < 0) == (2, True)


def test_draft_buffers_without_the_top_k_factor_trip_at_start_up(on_device, target, tmp_path, monkeypatch):
    function = shape.buffer_capacity
    monkeypatch.setattr(function, "__code__", function.__code__)
    monkeypatch.setattr(function, "reverted", None, raising=False)
    apply(next(revert for revert in REVERTS if revert.name == "draft-buffer-topk"))
    with pytest.raises(InvariantError, match="'expanded' needs 4 x 6 entries, but its capacity is 4 x 3"):
        on_device(write_head(tmp_path, target), **TREE)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"tp_size": 64}, "64 GPUs are needed"),
        ({"quantization": "int4"}, "--quantization int4"),
    ],
)
def test_what_it_lacks_is_refused_by_name(on_device, flags, cause):
    with pytest.raises(LoadError, match=f"--device cuda cannot be used: .*{cause}"):
        on_device(**flags)


def test_replicas_take_gpus_only_if_there_is_one_for_each(device, target, monkeypatch):
    replicas = pytest.importorskip("tercel.fleet.replicas")
    monkeypatch.setattr("tercel.runner.device.gpu_likely", lambda: True)
    for count, expected in ((device.count, ("cuda", 0.8)), (64, ("cpu", 0.8 / 64))):
        started = replicas.Replicas(EngineConfig(str(target), dp_size=count), replicas.ServerConfig(), "")
        assert {(engine.device, engine.mem_fraction_static) for engine in started._engines} == {expected}


def test_a_path_fits_a_query_tile_whatever_the_steps():
    flags = {"speculative_num_steps": 64, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": 64}
    widest = shape.DraftShape.from_config(EngineConfig("", speculative_adaptive=False, **flags))
    assert max(bucket.size.depth + 1 for bucket in list_buckets(widest, ALGORITHMS["EAGLE"], adaptive=False)) == 64


def test_auto_takes_the_gpu_unless_it_lacks_something(device, target, monkeypatch, caplog):
    monkeypatch.setattr("tercel.runner.device.gpu_likely", lambda: True)
    assert start(target, speculative_algorithm="NONE", max_running_requests=1).info.config.device == "cuda"
    if find_spec("tercel.backends._native"):
        assert start(target, quantization="int4").info.config.device == "cpu"
        assert "Running on the CPU, because" in caplog.text


def test_an_index_out_of_bounds_in_a_graph_is_an_error(on_device):
    loop = on_device(speculative_algorithm="NONE", disable_overlap_schedule=True)
    loop.add(request([1, 2], max_new_tokens=5))
    loop.step()
    (seq,) = loop.scheduler.running
    seq.lease.page_tables[0][0] = 1 << 20
    with pytest.raises(InvariantError, match="a kernel on the GPU met a page outside its store"):
        loop.step()


def test_a_standalone_draft_may_have_fewer_tokens_than_its_target(on_device, plain, target, tmp_path):
    draft = write_model(tmp_path, num_key_value_heads=1, **SIZES | {"vocab_size": 3})
    shutil.copy(target / "tokenizer.json", draft)
    entry = replace(asked()[1], sampling=replace(asked()[1].sampling, max_new_tokens=4))
    (answer,) = run(on_device(draft, **TREE), [entry])
    assert answer.logprobs == plain[1].logprobs[:4]
    assert answer.last.speculation.proposed > 0
    assert max(answer.tokens[1:-1]) >= 3
