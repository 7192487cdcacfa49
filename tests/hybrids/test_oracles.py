"""Qwen3.5 against transformers, on tiny random checkpoints, with no engine around the model."""

import functools
import random

import numpy as np
import pytest

from tercel.backends import create_backend
from tercel.core.config import EngineConfig
from tercel.core.step import ROOT, Step
from tercel.loader.placement import Placement
from tercel.loader.target import TargetSource
from tercel.models.executor import Executor
from tests.support.hybrid import FULL, LINEAR, VOCABULARY, write_hybrid
from tests.support.running import span_in

TOKENS = random.Random(0).choices(range(VOCABULARY), k=70)  # more than one of transformers' chunks
GAP = 0.01  # among logits that spread over about 8; our KV is float16
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 32}
CASES = {
    "dense": {},
    "dense-wrapped-tied": {"wrapped": True, "tie_word_embeddings": True},
    "moe": {"moe": True},
    "moe-wrapped-separate": {"moe": True, "wrapped": True, "stacked": False},
    "other-sizes": {
        "layer_types": [FULL, LINEAR, LINEAR, FULL],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 3,
        "linear_key_head_dim": 32,
        "linear_conv_kernel_dim": 2,
        "attention_bias": True,
        "rms_norm_eps": 0.01,
        "rope_parameters": YARN | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
    },
}
both_backends = pytest.mark.parametrize("device", ["cpu", "torch"])


@pytest.fixture(scope="module")
def hybrids(tmp_path_factory):
    return functools.cache(lambda case: write_hybrid(tmp_path_factory.mktemp(case), **CASES[case]))


def load(folder, device="cpu", **flags):
    source = TargetSource(EngineConfig(str(folder), **flags), Placement(create_backend(device, 1)), progress=False)
    return Executor.alone(source.load().model, pages=8, page_size=16)


def read(executor, start, run, nodes=(), parents=(), path=()):
    """Run one pass and commit it. Return the logits of every row."""
    span = span_in(executor, start, len(run), [*run, *nodes], parents)
    hidden = executor.forward(Step([span], range(len(span.tokens)))).hidden
    executor.commit([span], [path])
    return executor.model.logits(hidden).copy()


@both_backends
@pytest.mark.parametrize("case", CASES)
def test_logits_match_in_a_run_and_token_by_token(hybrids, case, device):
    hybrid = hybrids(case)
    executor = load(hybrid.folder, device)
    whole = read(executor, 0, TOKENS)
    single = np.concatenate([read(executor, at, TOKENS[at : at + 1]) for at in range(20)])
    np.testing.assert_allclose(whole, hybrid.logits(TOKENS), atol=GAP)
    np.testing.assert_allclose(single, whole[:20], rtol=0, atol=0 if device == "cpu" else GAP)


@both_backends
@pytest.mark.parametrize("case", ["dense", "moe", "other-sizes"])
def test_logits_match_at_every_node_of_a_tree_and_after_its_accepted_path(hybrids, case, device):
    hybrid = hybrids(case)
    executor = load(hybrid.folder, device)
    parents = [ROOT, ROOT, 0, 1, 1, 4, 2, 5, 7]
    nodes = TOKENS[30:39]
    texts = {ROOT: TOKENS[:12]}
    for node, parent in enumerate(parents):
        texts[node] = [*texts[parent], nodes[node]]
    read(executor, 0, TOKENS[:11])
    rows = read(executor, 11, TOKENS[11:12], nodes, parents, path=[1, 4, 5, 7])
    np.testing.assert_allclose(rows, [hybrid.logits(text)[-1] for text in texts.values()], atol=GAP)
    after = read(executor, len(texts[7]), TOKENS[40:45])
    np.testing.assert_allclose(after, hybrid.logits([*texts[7], *TOKENS[40:45]])[-5:], atol=GAP)


@pytest.mark.parametrize("moe", [False, True], ids=["dense", "moe"])
@pytest.mark.parametrize(
    ("stored", "flags", "fmt", "gap"),
    [
        ("bfloat16", {}, "bf16", 0.05),
        ("bfloat16", {"dtype": "float32"}, "f32", 0.001),
        ("float16", {}, "f16", 0.001),
        ("bfloat16", {"quantization": "int8"}, "int8", 0.15),
        ("bfloat16", {"quantization": "int4"}, "int4", 0.75),
    ],
)
def test_every_weight_format(tmp_path, moe, stored, flags, fmt, gap):
    """Random weights magnify rounding. An unrelated model has a median gap of 1.2."""
    hybrid = write_hybrid(tmp_path, moe=moe, dtype=stored)
    executor = load(tmp_path, **flags)
    assert executor.model.format == fmt
    assert np.median(np.abs(read(executor, 0, TOKENS) - hybrid.logits(TOKENS))) < gap
