from pathlib import Path

import gguf
import numpy as np
import pytest

from benchmarks.quantisation import compare, logprobs
from tercel.backends.cpu import CpuBackend
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.folders import read_json
from tercel.loader.hub import find_model
from tercel.loader.matrix_formats import packed_size
from tercel.loader.weights import CheckpointWeights
from tercel.models.tensors import StoredTensor
from tercel.text.tokenizer import Tokenizer
from tests.support import llama_cpp
from tests.support.tiny import write_model

K_BLOCK = 256


@pytest.fixture(scope="module")
def folder():
    return find_model("HuggingFaceTB/SmolLM2-135M-Instruct", None, None, progress=False)


@pytest.fixture(scope="module")
def passages(folder):
    tokens = Tokenizer(folder).encode(" ".join((Path(__file__).parents[2] / "LICENSE").read_text().split()))
    return np.reshape(tokens[:384], (3, 128))


def rounded_to_q4_k_m(checkpoint, scratch):
    """The checkpoint with the values that llama-quantize gives its matrices, and their size.

    This model's rows do not divide into K blocks, so its usual Q4_K_M file falls back to Q5_0 and Q8_0, and is a fifth
    larger. Cut into rows of one block, the matrices get the types that they have in larger models.
    """
    config = read_json(checkpoint.path / "config.json")
    writer = gguf.GGUFWriter(scratch / "f16.gguf", "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    their_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    matrices = [name for name, tensor in checkpoint.tensors.items() if len(tensor.shape) == 2]
    names = {their_names.get_name(name, try_suffixes=[".weight"]): name for name in matrices}
    for theirs, ours in names.items():
        writer.add_tensor(theirs, checkpoint.tensors[ours].read().astype(np.float16).reshape(-1, K_BLOCK))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    llama_cpp.run("llama-quantize", scratch / "f16.gguf", scratch / "k.gguf", "Q4_K_M", 2)

    quantised = gguf.GGUFReader(scratch / "k.gguf").tensors
    assert {tensor.tensor_type.name for tensor in quantised} == {"Q4_K", "Q6_K"}
    tensors = dict(checkpoint.tensors)
    for tensor in quantised:
        name = names[tensor.name]
        values = gguf.dequantize(tensor.data, tensor.tensor_type).reshape(tensors[name].shape)
        tensors[name] = StoredTensor(values.shape, "F32", values.view)
    return checkpoint.with_tensors(tensors), sum(tensor.n_bytes for tensor in quantised)


def test_real_weights_lose_less_than_in_q8_0_and_q4_0(folder, passages):
    results = compare(folder, passages)
    divergence = {name: result[0] for name, result in results.items()}
    assert results["bf16"][1] < 0.02
    assert 0 < divergence["int8"] < divergence["Q8_0"]
    assert 0 < divergence["int4"] < divergence["Q4_0"]


def test_int4_loses_less_than_q4_k_m_and_is_no_larger(folder, passages, tmp_path):
    """Q4_K_M runs in float32 here, which spares it the rounding of activations."""
    checkpoint = Checkpoint(folder)
    backend = CpuBackend()
    rival, rival_bytes = rounded_to_q4_k_m(checkpoint, tmp_path)
    reference = logprobs(checkpoint, backend, "f32", passages)
    ours, theirs = (
        (np.exp(reference) * (reference - logprobs(weights, backend, fmt, passages))).sum(-1).mean()
        for weights, fmt in ((checkpoint, "int4"), (rival, "f32"))
    )
    assert packed_size(checkpoint, backend, "int4") <= rival_bytes
    assert 0 < ours < theirs


def test_a_norms_weights_guide_the_matrix_after_it(tmp_path):
    """As in SmolLM2-1.7B's first layers, the largest inputs meet the largest columns."""
    checkpoint = Checkpoint(write_model(tmp_path, hidden_size=64))
    ops = CpuBackend(1)
    rng = np.random.default_rng(0)
    sizes = np.where(np.arange(64) < 2, 50, 1).astype(np.float32)
    weight = rng.standard_normal((64, 64), np.float32) * sizes**0.3
    for name, array in (("input_layernorm", sizes), ("self_attn.q_proj", weight)):
        checkpoint.tensors[f"model.layers.0.{name}.weight"] = StoredTensor(array.shape, "F32", array.copy)
    guided = CheckpointWeights(checkpoint, ops, "int8").matrix(
        {"model.layers.0.self_attn.q_proj": 64}, 64, after_norm="model.layers.0.input_layernorm"
    )
    x = rng.standard_normal((32, 64), np.float32) * sizes
    errors = [
        np.abs(ops.to_numpy(ops.linear(ops.from_numpy(x), matrix)) - x @ weight.T).mean()
        for matrix in (guided, ops.make_matrix([weight], "int8"))
    ]
    assert errors[0] < errors[1] / 2
