"""Checkpoints that mix codes and floats."""

import numpy as np
import pytest

from tercel.backends.coded import Coding
from tercel.backends.cpu import CpuBackend
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import read_config
from tercel.loader.eagle.loading import borrow_head
from tercel.loader.matrix_formats import MatrixFormats, stored_format
from tercel.loader.weights import CheckpointWeights
from tercel.models.causal_lm import CausalLM
from tercel.models.tensors import StoredTensor
from tests.backends.test_codes import error
from tests.backends.test_linear import product
from tests.support.codes import coded
from tests.support.tiny import write_model

WIDTH = 64
FOUR_BITS = Coding(4, 32)


@pytest.fixture
def checkpoint(tmp_path):
    return Checkpoint(write_model(tmp_path, hidden_size=WIDTH, tie_word_embeddings=False))


@pytest.fixture(scope="module")
def backend():
    return CpuBackend(1)


def put_codes(checkpoint, name, matrix):
    checkpoint.tensors[f"{name}.weight"] = StoredTensor.coded(
        matrix.codes.shape, "coded", matrix.coding, lambda: matrix
    )
    return matrix.widen()


def test_projections_of_several_orders_and_codings_are_one_matrix(checkpoint, backend):
    parts = {
        "q": coded(FOUR_BITS, 32, WIDTH, seed=1, ordered=True),
        "k": coded(FOUR_BITS, 32, WIDTH, seed=2, ordered=True),
        "v": coded(Coding(8, 32), 32, WIDTH),
    }
    values = np.concatenate([put_codes(checkpoint, name, part) for name, part in parts.items()])
    matrix = CheckpointWeights(checkpoint, backend, "f32").matrix(dict.fromkeys(parts, 32), WIDTH)
    x = np.random.default_rng(0).standard_normal((3, WIDTH), np.float32)
    assert error(product(backend, x, matrix), x @ values.T) < 0.02


def test_a_flag_converts_the_floats_beside_codes(checkpoint, backend):
    put_codes(checkpoint, "coded", coded(FOUR_BITS, 32, WIDTH))
    half = np.zeros((32, WIDTH), np.float16)
    checkpoint.tensors["half.weight"] = StoredTensor(half.shape, "F16", half.copy)
    assert stored_format(checkpoint) == "f32"
    assert MatrixFormats(checkpoint, backend, "f32").of("half.weight") == "f16"
    assert MatrixFormats(checkpoint, backend, "f32", from_flag=True).of("half.weight") == "f32"


def test_a_draft_makes_no_copy_of_a_coded_head(checkpoint, backend):
    put_codes(checkpoint, "lm_head", coded(FOUR_BITS, *checkpoint.tensors["lm_head.weight"].shape))
    target = CausalLM(CheckpointWeights(checkpoint, backend, "f32"), read_config(checkpoint.path))
    assert borrow_head(target, checkpoint, "int8", None) is target.head


def test_a_matrix_that_is_always_widened_is_counted_as_floats(checkpoint, backend):
    put_codes(checkpoint, "attention.kv_b_proj", coded(FOUR_BITS, 32, WIDTH))
    assert MatrixFormats(checkpoint, backend, "bf16").packed_size("attention.kv_b_proj.weight") == 2 * 32 * WIDTH


def test_widening_is_reported_when_the_cache_has_the_matrix_too(checkpoint, backend, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("tercel.loader.matrices._WORTH_CACHING", 0)
    head = checkpoint.tensors["lm_head.weight"]
    checkpoint.tensors["lm_head.weight"] = StoredTensor(head.shape, "IQ3_S", head.read, quantised=True)
    for _ in range(2):
        weights = CheckpointWeights(checkpoint, backend, "int8", use_cache=True)
        CausalLM(weights, read_config(checkpoint.path))
        weights.finish()
    assert caplog.text.count("tensors in IQ3_S cannot run") == 2
