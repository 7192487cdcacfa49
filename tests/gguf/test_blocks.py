"""The block readers against the `gguf` package's dequantiser."""

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

from tercel.core.errors import LoadError
from tercel.loader.gguf.header import TensorInfo
from tercel.loader.gguf.reading import stored
from tercel.loader.gguf.tensors import renamed

WITH_KERNELS = [
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_XS", "IQ4_NL", "MXFP4"),
]
WIDENED = ["IQ2_XXS", "IQ3_S", "IQ1_M", "TQ2_0", "NVFP4"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random scales include infinities


def random_tensor(path, name, shape):
    """Random bytes, which reach codes and scales that no quantiser would choose."""
    kind = GGMLQuantizationType[name]
    block, size = GGML_QUANT_SIZES[kind]
    content = np.random.default_rng(0).integers(0, 256, (*shape[:-1], shape[-1] // block * size), np.uint8)
    path.write_bytes(bytes(7) + content.tobytes())
    return TensorInfo(path, shape, kind, 7), dequantize(content, kind)


def assert_same_bits(ours, theirs):
    assert np.array_equal(np.isnan(ours), np.isnan(theirs))
    assert np.array_equal(ours.view(np.uint32)[~np.isnan(ours)], theirs.view(np.uint32)[~np.isnan(ours)])


@pytest.mark.parametrize("name", WITH_KERNELS + WIDENED)
@pytest.mark.parametrize("shape", [(1, 256), (1501, 768)])  # the larger is decoded in several pieces
def test_values_are_unchanged(tmp_path, name, shape):
    info, expected = random_tensor(tmp_path / "bytes", name, shape)
    tensor = stored(info)
    assert tensor.quantised
    assert (tensor.codes is not None) == (name in WITH_KERNELS)
    assert_same_bits(tensor.read(), expected)


def test_an_expert_keeps_its_codes_and_is_read_alone(tmp_path):
    info, expected = random_tensor(tmp_path / "bytes", "Q4_K", (3, 8, 256))
    tensors = renamed({"blk.0.ffn_gate_up_exps.weight": info})
    info.file.write_bytes(info.file.read_bytes()[:-1])
    up = tensors["model.layers.0.mlp.experts.1.up_proj.weight"]
    assert_same_bits(up.codes.read().widen(), expected[1, 4:])
    with pytest.raises(LoadError, match="became shorter"):
        tensors["model.layers.0.mlp.experts.2.up_proj.weight"].read()
