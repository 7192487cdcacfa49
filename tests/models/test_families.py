"""What follows from a family's list of layers, before any weights are read."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tercel.backends.cpu import CpuBackend
from tercel.layers.base import Operation
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import read_config
from tercel.loader.weights import CheckpointWeights
from tercel.models.causal_lm import CausalLM
from tests.models.cases import CASES
from tests.mtp.checkpoints import GEMMA_EXPERTS, text_config
from tests.support.tiny import write_model

BASIC = [Operation.ATTENTION, Operation.SWIGLU]
GEMMA = ["SCORE_SCALE", "VALUE_NORM", "GEGLU", "SOFT_CAP"]


@pytest.mark.parametrize(
    ("family", "options", "needed"),
    [
        ("deepseek_v3", {}, ["LATENT_ATTENTION", "SIGMOID_ROUTING"]),
        ("glm4_moe", {}, ["PARTIAL_ROTARY", "SIGMOID_ROUTING"]),
        # Here only the NEXTN layer has experts.
        ("glm4_moe", {"first_k_dense_replace": 3, "partial_rotary_factor": 1.0}, ["SIGMOID_ROUTING"]),
        ("gemma4_text", {}, [*GEMMA, "SHARED_KV"]),
        ("gemma4_text", GEMMA_EXPERTS, [*GEMMA, "KEYS_AS_VALUES", "SOFTMAX_ROUTING"]),
    ],
)
def test_a_models_operations_follow_from_its_layers(tmp_path, family, options, needed):
    text_config(family, **options).save_pretrained(tmp_path)
    assert {operation.name for operation in read_config(tmp_path).operations_beyond(BASIC)} == set(needed)


@pytest.mark.parametrize("name", CASES)
def test_what_a_family_needs_beyond_llama(cases, name):
    needed = {
        "gpt_oss": {"SINKS", "CLAMPED_SWIGLU", "EXPERT_BIAS", "SOFTMAX_ROUTING"},
        "gemma3_text": {"SCORE_SCALE", "GEGLU"},
        "ministral3": {"QUERY_SCALING"},
        "glm4_moe_lite": {"LATENT_ATTENTION", "SIGMOID_ROUTING"},
        "qwen3_vl_moe_text": {"SOFTMAX_ROUTING"},
    }.get(CASES[name].model_type, set())
    needed |= {"gemma3": {"SOFT_CAP"}, "phi4-mini": {"PARTIAL_ROTARY"}}.get(name, set())
    assert {operation.name for operation in read_config(cases(name)).operations_beyond(BASIC)} == needed


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("mixtral", {}), ("qwen3_moe", {"mlp_only_layers": [1]})]
)
def test_the_active_share_is_that_of_the_checkpoints_matrices(tmp_path, family, options):
    tensors = Checkpoint(write_model(tmp_path, family, **options)).tensors
    del tensors["model.embed_tokens.weight"]
    sizes = {name: math.prod(tensor.shape) for name, tensor in tensors.items() if len(tensor.shape) == 2}
    idle = sum(size for name, size in sizes.items() if ".experts." in name) * 5 / 8  # a row takes 3 experts of 8
    assert read_config(tmp_path).active_share == pytest.approx(1 - idle / sum(sizes.values()))


def test_logits_that_stay_with_the_backend_have_the_soft_cap(tmp_path):
    config = read_config(write_model(tmp_path))
    backend = CpuBackend(1)
    hidden = backend.from_numpy(np.random.default_rng(0).standard_normal((2, config.hidden_size), np.float32))

    def project(config):
        model = CausalLM(CheckpointWeights(Checkpoint(tmp_path), backend, "f32"), config)
        return backend.to_numpy(model.project(hidden))

    np.testing.assert_allclose(project(replace(config, logit_cap=0.5)), 0.5 * np.tanh(project(config) / 0.5), atol=1e-5)
