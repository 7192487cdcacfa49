"""Each format against the code of its own tool, and against transformers on the values that it stands for."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tercel.backends.coded import Coding
from tercel.loader import formats as files
from tercel.loader.checkpoint import Checkpoint
from tests.models.cases import their_logits
from tests.mtp.checkpoints import edit_tensors
from tests.mtp.test_oracles import GAP, our_logits
from tests.quantised.checkpoints import (
    FIXTURE_NAMES,
    FIXTURES,
    PROJECTIONS,
    compress,
    copy_fixture,
    digest,
    edit_settings,
    to_fp8,
)
from tests.support.running import accepted, request, run, start
from tests.support.tiny import edit_config, write_model

LAYER = "model.layers.0"


def digests(folder):
    return {name: digest(tensor.read()) for name, tensor in Checkpoint(folder).tensors.items() if tensor.quantised}


def expected_digests(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())["digests"]


def assert_same_values(twins):
    small, wide = (Checkpoint(folder).tensors for folder in twins)
    assert small.keys() == wide.keys()
    assert any(tensor.quantised for tensor in small.values())
    for name, tensor in small.items():
        assert tensor.shape == wide[name].shape
        np.testing.assert_array_equal(tensor.read(), wide[name].read(), name, strict=True)
        if tensor.codes:
            matrix = tensor.codes.read()
            assert matrix.coding == tensor.codes.coding
            assert matrix.codes.max() < 2**matrix.coding.bits


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 32}
    return write_model(tmp_path_factory.mktemp("llama"), **sizes)


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_values_are_those_of_the_tool_that_wrote_them(name):
    assert digests(FIXTURES / name) == expected_digests(name) != {}


@pytest.mark.parametrize("name", ["mxfp4", "fp8"])
def test_values_are_those_of_transformers(formats, name):
    assert_same_values(formats(name))


def test_logits_match_transformers(any_format):
    expected = their_logits(any_format.wide)
    np.testing.assert_allclose(our_logits(any_format.small, device="torch", dtype="float32"), expected, atol=GAP)
    # The integer kernels round activations to int8.
    assert np.abs(our_logits(any_format.small) - expected).mean() < 0.06 * expected.std()


def test_speculation_gives_the_same_answer(any_format):
    sampled = request(range(20), 1, temperature=0.8, sampling_seed=1, max_new_tokens=16, ignore_eos=True)
    asked = [request([5, 9, 2] * 9, 0, max_new_tokens=16, ignore_eos=True), sampled]
    plain = [run(start(any_format.small, speculative_algorithm="NONE", threads=1), [entry])[0] for entry in asked]
    draft = {"speculative_draft_model_path": str(any_format.small), "speculative_adaptive": False}
    drafted = run(start(any_format.small, **draft, chunked_prefill_size=16, threads=1), asked)
    assert drafted == plain
    assert accepted(drafted) > 5


@pytest.mark.parametrize(
    ("name", "matrix", "coding", "ordered"),
    [
        ("awq", "mlp.up_proj", Coding(4, 64, "f16", "zero_points"), False),
        ("gptq", "mlp.up_proj", Coding(4, 64, "f16"), True),
        ("gptq-mixed", "mlp.up_proj", Coding(8, 64, "f16", "zero_points"), True),
        ("gptq-mixed", "mlp.gate_proj", Coding(4, 32, "f16", "zero_points"), True),  # 2 bits
        ("gptq-v2", "mlp.down_proj", Coding(4, 64, "f16"), False),  # 3 bits, in groups of 128
        ("llmcompressor", "self_attn.o_proj", Coding(8, 64, "bf16"), False),
        ("compressed-tensors-actorder", "mlp.up_proj", Coding(4, 32, "f16", "zero_points"), True),
    ],
)
def test_integers_keep_their_codes(name, matrix, coding, ordered):
    codes = Checkpoint(FIXTURES / name).tensors[f"{LAYER}.{matrix}.weight"].codes
    assert codes.coding == codes.read().coding == coding
    assert (codes.read().order is not None) == ordered


def test_groups_that_no_kernel_has_are_widened():
    tensor = Checkpoint(FIXTURES / "gptq-v2").tensors[f"{LAYER}.self_attn.v_proj.weight"]
    assert tensor.quantised
    assert not tensor.codes


@pytest.mark.parametrize("matrix", ["mlp.gate_proj", "mlp.down_proj", "self_attn.o_proj", "mlp.up_proj"])
def test_gptq_v1_may_have_a_zero_point_of_0(matrix):
    """It is stored as -1. The fixture has one at 2, 3, 4 and 8 bits, so its digests cover the case."""
    tensor = Checkpoint(FIXTURES / "gptq-mixed").tensors[f"{LAYER}.{matrix}.weight"]
    assert (tensor.codes.read().offsets == 0).any()


def _group(size):
    return {"strategy": "group", "group_size": size}


BYTES = {"format": "int-quantized"}
SCHEMES = [
    {"num_bits": 4, **_group(128)},
    {"num_bits": 4, **_group(32), "symmetric": False},
    {"num_bits": 4, "strategy": "channel", "symmetric": False},
    {"num_bits": 4, "strategy": "tensor", "symmetric": False},
    {"num_bits": 3, **_group(64), "symmetric": False},
    {"num_bits": 2, **_group(16)},
    {"num_bits": 8, **_group(128), "symmetric": False},
    {"num_bits": 8, "strategy": "channel", "group_size": -1},
    BYTES | {"num_bits": 8, "strategy": "channel"},
    BYTES | {"num_bits": 8, "strategy": "tensor", "symmetric": False},
    BYTES | {"num_bits": 8, "strategy": "block", "block_structure": [48, 64]},
    BYTES | {"num_bits": 4, **_group(128)},
    {"type": "float", "strategy": "tensor"},
    {"type": "float", "strategy": "channel"},
    {"type": "float", "strategy": "block", "block_structure": [48, 96]},
]


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: "-".join(map(str, scheme.values())))
def test_values_are_those_of_compressed_tensors(llama, tmp_path, scheme):
    assert_same_values(compress(llama, tmp_path, {PROJECTIONS: scheme}, torch.bfloat16))


def test_groups_whose_tensors_have_the_same_shapes_are_told_apart(llama, tmp_path):
    groups = {
        "o_proj.weight": {"num_bits": 8, **_group(64)},
        r"(up_proj|tokens|head)\.w": {"num_bits": 4, **_group(128)},
    }
    twins = compress(llama, tmp_path, groups)
    stored = load_file(twins.small / "model.safetensors")
    for part in ("packed", "scale"):
        eight, four = (stored[f"{LAYER}.{module}.weight_{part}"] for module in ("self_attn.o_proj", "mlp.up_proj"))
        assert eight.shape[1] == four.shape[1]
    assert_same_values(twins)


def test_older_compressed_tensors_stored_more(llama, tmp_path):
    """Symmetric matrices had zero points, and group indices that were never set."""

    def add(tensors):
        tensors[f"{LAYER}.mlp.up_proj.weight_zero_point"] = torch.zeros(128, 1, dtype=torch.int8)
        tensors[f"{LAYER}.mlp.up_proj.weight_g_idx"] = torch.full((256,), -1, dtype=torch.int32)

    twins = compress(llama, tmp_path)
    edit_tensors(twins.small, add)
    settings = json.loads((twins.small / "config.json").read_text())["quantization_config"]
    edit_config(twins.small, "quantization_config", compression_config=settings)
    assert_same_values(twins)


def test_fp8_scales_may_be_powers_of_two(llama, tmp_path):
    assert_same_values(to_fp8(llama, tmp_path, [32, 64], scale_fmt="ue8m0"))


@pytest.mark.parametrize("apart", [False, True])
def test_fp8_as_modelopt_names_it(llama, tmp_path, apart):
    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace("_inv", "").replace("activation_", "input_")] = tensors.pop(name)
        tensors[f"{LAYER}.self_attn.k_proj.k_scale"] = torch.ones(())

    twins = to_fp8(llama, tmp_path)
    edit_tensors(twins.small, rename)
    edit_config(twins.small, quantization_config=None if apart else {"quant_algo": "FP8"})
    if apart:
        (twins.small / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert_same_values(twins)


def test_settings_may_be_in_an_older_file(tmp_path):
    awq = copy_fixture("awq", tmp_path / "awq")
    edit_config(awq, "quantization_config")
    (awq / "quant_config.json").write_text(json.dumps({"w_bit": 4, "q_group_size": 64, "version": "GEMM"}))
    assert digests(awq) == expected_digests("awq")
    gptq = copy_fixture("gptq-v2", tmp_path / "gptq")
    edit_settings(gptq, "format", "checkpoint_format")  # quantize_config.json still has them
    assert digests(gptq) == expected_digests("gptq-v2")


def test_gptq_without_act_order_needs_no_group_indices(tmp_path):
    folder = copy_fixture("gptq-v2", tmp_path / "model")
    edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if name.endswith(".g_idx")])
    assert digests(folder) == expected_digests("gptq-v2")


def test_gptq_may_be_saved_by_torch(tmp_path):
    folder = copy_fixture("autogptq", tmp_path / "model")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert digests(folder) == expected_digests("autogptq")


def test_listing_reads_no_weights(any_format, monkeypatch):
    def read_only_shapes(file, name, *where):
        assert name.endswith(".weight_shape")
        return read(file, name, *where)

    read = files._read
    monkeypatch.setattr(files, "_read", read_only_shapes)
    assert any(tensor.quantised for tensor in Checkpoint(any_format.small).tensors.values())


def test_the_packed_cache_follows_a_corrected_config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("tercel.loader.matrices._WORTH_CACHING", 0)
    folder = copy_fixture("autogptq", tmp_path / "model")
    right = our_logits(folder, disable_weight_cache=True)
    edit_config(folder, quantization_config={"quant_method": "gptq", "checkpoint_format": "gptq_v2"})
    assert not np.array_equal(our_logits(folder), right)
    edit_config(folder, "quantization_config")
    assert np.array_equal(our_logits(folder), right)
    assert np.array_equal(our_logits(folder), right)  # from the cache
