"""Which matrices int4 gives more bits, and what it reads from the weights about their inputs."""

import math
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_dispatch__

from tercel.backends.cpu import CpuBackend
from tercel.distributed.tensor import shard_checkpoint
from tercel.loader import matrices
from tercel.loader.bit_budget import share_bits
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import read_config
from tercel.loader.input_sizes import InputSizes
from tercel.loader.matrix_formats import MatrixFormats
from tercel.loader.weights import CheckpointWeights
from tercel.models.causal_lm import CausalLM
from tercel.models.tensors import StoredTensor
from tests.support.tiny import write_model

WIDTH = 64


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int4")
    return write_model(folder, hidden_size=WIDTH, intermediate_size=WIDTH, tie_word_embeddings=False)


def shapes_of(layers, hidden, kv, inner, experts=0):
    mlps = [f"mlp.experts.{index}" for index in range(experts)] or ["mlp"]
    layer = {f"self_attn.{part}_proj": (kv if part in "kv" else hidden, hidden) for part in "qkvo"}
    layer |= {f"{mlp}.{part}_proj": (inner, hidden) for mlp in mlps for part in ("gate", "up")}
    layer |= {f"{mlp}.down_proj": (hidden, inner) for mlp in mlps}
    return {f"model.layers.{index}.{name}.weight": shape for index in range(layers) for name, shape in layer.items()}


def put(checkpoint, name, array):
    checkpoint.tensors[f"{name}.weight"] = StoredTensor(array.shape, "F32", array.copy)


def digest(folder, threads=1, **options):
    weights = CheckpointWeights(Checkpoint(folder), CpuBackend(threads), "int4", **options)
    loaded = CausalLM(weights, read_config(folder))
    return weights.finish(), weights.backend.packed_bytes(loaded.layers[-1].mlp.down).tobytes()


@pytest.mark.parametrize(
    "sizes", [(24, 2048, 2048, 8192), (36, 2048, 512, 11008), (80, 8192, 1024, 28672), (48, 2048, 512, 768, 16)]
)
def test_the_layers_take_nearly_half_a_bit_more_and_never_beyond(sizes):
    shapes = shapes_of(*sizes)
    formats = share_bits(shapes)
    bits = sum(int(formats[name][-1]) * math.prod(shape) for name, shape in shapes.items())
    assert 4.49 < bits / sum(map(math.prod, shapes.values())) <= 4.5
    assert share_bits(dict(reversed(shapes.items()))) == formats


def test_small_parts_get_the_most_bits_and_a_layers_experts_get_the_same():
    formats = share_bits(shapes_of(12, 2048, 512, 768, experts=64))
    assert {fmt for name, fmt in formats.items() if ".k_proj" in name or ".v_proj" in name} == {"int6"}
    for layer in range(12):
        experts = {name: fmt for name, fmt in formats.items() if f".{layer}.mlp.experts" in name}
        assert len({fmt for name, fmt in experts.items() if "down_proj" in name}) == 1
        assert len({fmt for name, fmt in experts.items() if "down_proj" not in name}) == 1


def test_an_embedding_gets_more_bits_only_if_it_is_the_head(model):
    checkpoint = Checkpoint(model)
    untied = MatrixFormats(checkpoint, CpuBackend(1), "int4")
    assert [untied.of(name) for name in ("model.embed_tokens.weight", "lm_head.weight")] == ["int4", "int6"]
    del checkpoint.tensors["lm_head.weight"]
    assert MatrixFormats(checkpoint, CpuBackend(1), "int4").of("model.embed_tokens.weight") == "int6"


@pytest.mark.parametrize("rank", [0, 1])
def test_a_ranks_share_loads_in_the_formats_of_the_whole(model, rank):
    whole = Checkpoint(model)
    share = shard_checkpoint(whole, read_config(model), SimpleNamespace(rank=rank, size=2))
    ours, theirs = (MatrixFormats(checkpoint, CpuBackend(1), "int4") for checkpoint in (share, whole))
    assert list(map(ours.of, share.tensors)) == list(map(theirs.of, whole.tensors))
    down = f"model.layers.1.mlp.down_proj[{rank + 1}/2]"
    CheckpointWeights(share, CpuBackend(1), "int4").matrix({down: WIDTH // 2}, WIDTH)


@pytest.mark.parametrize(
    ("reader", "norm", "telling"),
    [
        ("0.mlp.down_proj", None, ["0.mlp.gate_proj", "0.mlp.up_proj"]),
        ("1.mlp.gate_proj", "model.layers.1.post_attention_layernorm", ["0.self_attn.o_proj", "1.self_attn.o_proj"]),
    ],
    ids=["a massive neuron", "a large channel of the stream"],
)
def test_an_input_is_spared_if_large_rows_write_it(model, reader, norm, telling):
    rng = np.random.default_rng(0)
    checkpoint = Checkpoint(model)
    weight = rng.standard_normal((WIDTH, WIDTH), np.float32)
    put(checkpoint, f"model.layers.{reader}", weight)
    x = rng.standard_normal((32, WIDTH), np.float32)
    x[:, 7] *= 40
    ops = CpuBackend(1)

    def error(row_size):
        for name in telling:
            rows = rng.standard_normal(checkpoint.tensors[f"model.layers.{name}.weight"].shape, np.float32)
            rows[7] *= row_size
            put(checkpoint, f"model.layers.{name}", rows)
        weights = CheckpointWeights(checkpoint, ops, "int4")
        matrix = weights.matrix({f"model.layers.{reader}": WIDTH}, WIDTH, after_norm=norm)
        return np.abs(ops.to_numpy(ops.linear(ops.from_numpy(x), matrix)) - x @ weight.T).mean()

    assert error(row_size=5) < error(row_size=1) / 2


def test_an_mlp_of_zeros_gives_zeros(model):
    checkpoint = Checkpoint(model)
    for part in ("gate", "up", "down"):
        put(checkpoint, f"model.layers.0.mlp.{part}_proj", np.zeros((WIDTH, WIDTH), np.float32))
    ops = CpuBackend(1)
    down = CheckpointWeights(checkpoint, ops, "int4").matrix({"model.layers.0.mlp.down_proj": WIDTH}, WIDTH)
    assert not ops.to_numpy(ops.linear(ops.from_numpy(np.ones((1, WIDTH), np.float32)), down)).any()


def test_the_bits_depend_on_neither_the_threads_nor_numpys_instructions(model):
    """The digest covers every estimate."""
    code = "import sys, pathlib, tests.models.test_int4 as t; print(t.digest(pathlib.Path(sys.argv[1]), threads=3))"
    plain = os.environ | {"NPY_DISABLE_CPU_FEATURES": " ".join(__cpu_dispatch__)}
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    output = subprocess.check_output([sys.executable, "-c", code, model], env=plain, cwd=root, text=True)
    assert output.strip() == str(digest(model))


def test_a_second_start_estimates_nothing_and_gives_the_same_bits(model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(matrices, "_WORTH_CACHING", 0)
    first = digest(model, use_cache=True)
    monkeypatch.delattr(InputSizes, "of")
    assert digest(model, use_cache=True) == first
