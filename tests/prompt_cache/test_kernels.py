"""The same bits from disk on the real kernels: tiny random models of each kind, and then real weights."""

import contextlib
import random
import shutil
import signal

import numpy as np
import pytest

import tercel
from tercel.backends.cpu import instruction_sets
from tests.mtp.checkpoints import write_pair
from tests.prompt_cache.lives import ask, files
from tests.support.heads import write_head
from tests.support.hybrid import write_hybrid
from tests.support.running import SMALL, run, start, watch_drafts
from tests.support.server import serve, wait_for
from tests.support.tiny import write_model

PROMPT = random.Random(0).choices(range(96), k=70)
TEXT = "The three primary colours are red, yellow and blue. Mixing two of them gives another. " * 4
SAMPLING = {"max_new_tokens": 6, "temperature": 0.8, "sampling_seed": 7}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("target"), num_hidden_layers=6)


def life(folder, model, **flags):
    """Serve one request. Returns its answer, and the draft's logits, since a wrong draft never changes an answer."""
    drafts = []
    with contextlib.closing(start(model, threads=1, prompt_cache_dir=folder, **flags)) as loop:
        if loop.info.config.algorithm.has_model:
            watch_drafts(loop.runner.speculator.drafters[-1], lambda _, logits: drafts.append(logits))
        (answer,) = run(loop, [ask(PROMPT, max_new_tokens=8)])
    return answer, drafts


def with_draft(model, draft):
    return model, {"speculative_draft_model_path": str(draft)}


def with_own_draft(pair):
    return pair.folder, pair.flags


KINDS = {
    "a head": lambda folder, target: with_draft(target, write_head(folder, target)),
    "a standalone draft": lambda folder, target: with_draft(target, target),
    "latent KV and its MTP layer": lambda folder, _: with_own_draft(write_pair(folder, "deepseek_v3")),
    "windows and an assistant": lambda folder, _: with_own_draft(write_pair(folder, "gemma4_text")),
    "a hybrid and its MTP layer": lambda folder, _: (write_hybrid(folder).folder, {}),
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_the_answer_and_the_drafts_are_those_of_the_computed_prompt(tmp_path, target, kind):
    model, flags = kind(tmp_path / "model", target)
    computed, drafts = life(tmp_path / "cache", model, speculative_adaptive=False, **flags)
    restored, same_drafts = life(tmp_path / "cache", model, speculative_adaptive=False, **flags)
    assert (computed.last.cached_tokens, restored.last.disk_tokens) == (0, 64)
    assert restored == computed
    assert len(drafts) > 5
    assert np.array_equal(drafts, same_drafts)


def test_engines_that_could_differ_in_a_bit_share_no_file(tmp_path, target, monkeypatch):
    cache = tmp_path / "cache"
    head = {"speculative_draft_model_path": str(write_head(tmp_path / "head", target))}
    other_head = {"speculative_draft_model_path": str(write_head(tmp_path / "other head", target, seed=1))}
    unquantised_head = head | {"speculative_draft_model_quantization": "unquant"}
    int8 = {"quantization": "int8", "disable_weight_cache": True}
    for flags in ({}, {"dtype": "bfloat16"}, int8, {"page_size": 8}, head, other_head, unquantised_head):
        assert life(cache, target, **flags)[0].last.cached_tokens == 0, flags

    copy = shutil.copytree(target, tmp_path / "copy")
    assert life(cache, copy, max_total_tokens=256, chunked_prefill_size=7)[0].last.disk_tokens == 64
    assert life(cache, write_model(copy, num_hidden_layers=6, seed=1))[0].last.cached_tokens == 0
    for other in instruction_sets()[1:2]:
        monkeypatch.setenv("TERCEL_ISA", other)
        assert life(cache, target)[0].last.cached_tokens == 0


def test_real_weights_give_the_same_bits_in_an_engine_after_a_killed_server(tmp_path):
    body = {"sampling_params": SAMPLING, "return_logprob": True, "top_logprobs_num": 3}
    with serve("--prompt-cache-dir", tmp_path, "--threads", 1) as server:
        computed = server.http.post("/generate", json={"text": TEXT} | body).json()
        pages = (computed["meta_info"]["prompt_tokens"] - 1) // 16
        wait_for(lambda: len(files(tmp_path)) >= pages, "the writes")
        server.process.send_signal(signal.SIGKILL)
    with tercel.Engine(SMALL, prompt_cache_dir=tmp_path, threads=1) as engine:
        restored = engine.generate(TEXT, **body)
        assert engine.flush_cache()
    assert not files(tmp_path)
    assert (computed["meta_info"]["cached_tokens"], restored["meta_info"]["cached_tokens"]) == (0, 16 * pages)
    assert restored["meta_info"]["cached_tokens_details"]["storage"] == 16 * pages >= 64
    assert restored["output_ids"] == computed["output_ids"]
    for key in ("output_token_logprobs", "output_top_logprobs"):
        assert np.array_equal(restored["meta_info"][key], computed["meta_info"][key])
