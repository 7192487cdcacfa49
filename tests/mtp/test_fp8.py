"""Block-FP8 checkpoints."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from tercel.core.errors import LoadError
from tercel.loader.checkpoint import Checkpoint
from tests.mtp.checkpoints import edit_tensors, pattern
from tests.support.running import accepted, request, run, start
from tests.support.tiny import edit_config

pytestmark = pytest.mark.mtp
BLOCK = (16, 32)  # most of the tiny matrices end in partial blocks
SETTINGS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
MATRIX = "model.layers.0.self_attn.o_proj.weight"


def quantise(matrix):
    """The codes, the scales, and the matrix that they stand for."""
    codes = torch.empty_like(matrix, dtype=torch.float8_e4m3fn)
    rounded = torch.empty_like(matrix)
    rows, columns = (range(0, size, step) for size, step in zip(matrix.shape, BLOCK, strict=True))
    scales = torch.empty(len(rows), len(columns))
    for i, top in enumerate(rows):
        for j, left in enumerate(columns):
            block = slice(top, top + BLOCK[0]), slice(left, left + BLOCK[1])
            scales[i, j] = matrix[block].abs().max() / 448
            codes[block] = (matrix[block] / scales[i, j]).to(codes.dtype)
            rounded[block] = codes[block].float() * scales[i, j]
    return codes, scales, rounded


@pytest.fixture(scope="module")
def twins(pairs, tmp_path_factory):
    """A checkpoint in FP8, and one with the same values in float32."""
    source = pairs("deepseek", trained=True).folder
    root = tmp_path_factory.mktemp("fp8")
    small = shutil.copytree(source, root / "small")
    wide = shutil.copytree(source, root / "wide")
    rounded = {}

    def to_fp8(tensors):
        for name in [name for name in tensors if "_proj" in name and "eh_proj" not in name]:
            tensors[name], tensors[f"{name}_scale_inv"], rounded[name] = quantise(tensors[name])

    edit_tensors(small, to_fp8)
    edit_tensors(wide, lambda tensors: tensors.update(rounded))
    edit_config(small, quantization_config=SETTINGS)
    return small, wide


FLAGS = [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"quantization": "int8"}, {"device": "torch", "dtype": "float32"}]


@pytest.mark.parametrize("flags", FLAGS, ids=str)
def test_fp8_gives_the_answers_and_the_drafts_of_its_values(twins, flags):
    asked = [request(pattern(3, 20), max_new_tokens=16)]
    small, wide = (run(start(folder, speculative_adaptive=False, threads=1, **flags), asked) for folder in twins)
    assert small == wide
    assert accepted(small) == accepted(wide) > 5


def test_transformers_widens_alike_also_with_scales_in_another_shard(tmp_path):
    codes, scales, _ = quantise(torch.randn(48, 64, generator=torch.Generator().manual_seed(0)))
    save_file({"a.weight": codes}, tmp_path / "one.safetensors")
    save_file({"a.weight_scale_inv": scales}, tmp_path / "two.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": SETTINGS}))
    expected = Fp8Dequantize(SimpleNamespace())._dequantize_one(codes, scales).numpy()
    (tensor,) = Checkpoint(tmp_path).tensors.values()
    np.testing.assert_array_equal(tensor.read(), expected, strict=True)


DAMAGE = {
    "o_proj.weight_scale_inv is missing": lambda f: edit_tensors(f, lambda t: t.pop(f"{MATRIX}_scale_inv")),
    r"_scale_inv has shape .*, not \[1, 1\]": lambda f: edit_config(
        f, quantization_config=SETTINGS | {"weight_block_size": [128, 128]}
    ),
    "which no quantization_config": lambda f: edit_config(f, "quantization_config"),
    "'e5m2' - at `..fmt`": lambda f: edit_config(f, quantization_config=SETTINGS | {"fmt": "e5m2"}),
    r"_scale_inv has shape .* or \[\]": lambda f: edit_config(f, quantization_config={"quant_method": "fp8"}),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_scales_that_do_not_fit_the_config_are_refused_by_name(twins, tmp_path, cause):
    folder = shutil.copytree(twins[0], tmp_path / "model")
    DAMAGE[cause](folder)
    with pytest.raises(LoadError, match=cause):
        start(folder)
