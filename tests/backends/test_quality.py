from pathlib import Path

import numpy as np

from benchmarks.quantisation import compare
from tercel.backends.cpu import CpuBackend
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.hub import find_model
from tercel.loader.weights import CheckpointWeights
from tercel.models.tensors import StoredTensor
from tercel.text.tokenizer import Tokenizer
from tests.support.tiny import write_model


def test_real_weights_lose_no_more_than_in_llama_cpp():
    folder = find_model("HuggingFaceTB/SmolLM2-135M-Instruct", None, None, progress=False)
    tokens = Tokenizer(folder).encode(" ".join((Path(__file__).parents[2] / "LICENSE").read_text().split()))
    results = compare(folder, np.reshape(tokens[:384], (3, 128)))
    divergence = {name: result[0] for name, result in results.items()}
    assert results["bf16"][1] < 0.02
    assert 0 < divergence["int8"] < divergence["Q8_0"]
    assert 0 < divergence["int4"] < 1.1 * divergence["Q4_0"]  # they are level, and so few tokens leave 10% of noise


def test_a_norms_weights_guide_the_matrix_after_it(tmp_path):
    """As in SmolLM2-1.7B's first layers, the largest inputs meet the largest columns."""
    checkpoint = Checkpoint(write_model(tmp_path, hidden_size=64))
    ops = CpuBackend(1)
    rng = np.random.default_rng(0)
    sizes = np.where(np.arange(64) < 2, 50, 1).astype(np.float32)
    weight = rng.standard_normal((64, 64), np.float32) * sizes**0.3
    for name, array in (("input_layernorm", sizes), ("self_attn.q_proj", weight)):
        checkpoint.tensors[f"model.layers.0.{name}.weight"] = StoredTensor(array.shape, "F32", array.copy)
    guided = CheckpointWeights(checkpoint, ops, "int4").matrix(
        {"model.layers.0.self_attn.q_proj": 64}, 64, after_norm="model.layers.0.input_layernorm"
    )
    x = rng.standard_normal((32, 64), np.float32) * sizes
    errors = [
        np.abs(ops.to_numpy(ops.linear(ops.from_numpy(x), matrix)) - x @ weight.T).mean()
        for matrix in (guided, ops.make_matrix([weight], "int4"))
    ]
    assert errors[0] < errors[1] / 2
