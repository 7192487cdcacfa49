"""Quantised checkpoints, each with a twin in float32 that has the same values according to the format's own code."""

import hashlib
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file

from tests.mtp.checkpoints import edit_tensors
from tests.support.tiny import edit_config, write_tokenizer

FIXTURES = Path(__file__).with_name("fixtures")  # written by write_fixtures.py
FIXTURE_NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/expected.json"))
PROJECTIONS = r"(proj\w*|\.w[123]|fc)\.weight$"
W4 = {"num_bits": 4, "strategy": "channel"}


class Twins(NamedTuple):
    small: Path
    wide: Path


def digest(matrix):
    """Of a matrix's float32 values. Adding 0 makes one value of 0 and -0."""
    assert matrix.dtype == np.float32
    return f"{list(matrix.shape)} {hashlib.sha256((matrix + np.float32(0)).tobytes()).hexdigest()[:32]}"


def copy_fixture(name, folder):
    return write_tokenizer(shutil.copytree(FIXTURES / name, folder), 96)


def edit_settings(folder, *removed, **changed):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config={key: settings[key] for key in settings.keys() - {*removed}} | changed)


def fixture_twins(name, root):
    """The twin's values are Tercel's, and are shown to be the tool's by their digests."""
    from tercel.loader.checkpoint import Checkpoint

    small = copy_fixture(name, root / "small")
    wide = copy_fixture(name, root / "wide")
    digests = json.loads((small / "expected.json").read_text())["digests"]
    tensors = Checkpoint(small).tensors
    assert {key: digest(tensor.read()) for key, tensor in tensors.items() if tensor.quantised} == digests
    arrays = {key: tensor.read().astype(np.float32) for key, tensor in tensors.items() if not key.endswith(".bias")}
    save_file({key: torch.tensor(array) for key, array in arrays.items()}, wide / "model.safetensors")
    edit_config(wide, "quantization_config")
    (wide / "quantize_config.json").unlink(missing_ok=True)
    return Twins(small, wide)


def quantise(source, root, settings, convert):
    """`convert(name, tensor)` returns the tensors to store and the values that they stand for, or None."""
    small = shutil.copytree(source, root / "small")
    wide = shutil.copytree(source, root / "wide")
    values = {}

    def edit(tensors):
        for name in list(tensors):
            if converted := convert(name, tensors[name]):
                del tensors[name]
                stored, values[name] = converted
                tensors.update({key: tensor.contiguous() for key, tensor in stored.items()})

    edit_tensors(small, edit)
    assert values
    edit_tensors(wide, lambda tensors: tensors.update({name: value.contiguous() for name, value in values.items()}))
    edit_config(small, quantization_config=settings)
    return Twins(small, wide)


def compress(source, root, groups=None, scale_dtype=torch.float32):
    """With compressed-tensors. `groups` has, for patterns of tensors' names, the arguments of their weights."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    schemes = {}
    for pattern, arguments in (groups or {PROJECTIONS: W4}).items():
        default = "float-quantized" if arguments.get("type") == "float" else "pack-quantized"
        weights = {key: value for key, value in arguments.items() if key != "format"}
        packing = arguments.get("format", default)
        schemes[pattern] = QuantizationScheme(targets=[f"re:.*{pattern}"], weights=weights, format=packing)

    def convert(name, matrix):
        scheme = next((scheme for pattern, scheme in schemes.items() if re.search(pattern, name)), None)
        if not scheme or matrix.ndim != 2:
            return None
        blocks = _blocks(matrix, scheme.weights)
        scales, zero_points = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
        state = {"weight": matrix, "weight_scale": scales.to(scale_dtype), "weight_zero_point": zero_points}
        if scheme.weights.strategy == "tensor":
            state |= {key: state[key].reshape(1) for key in ("weight_scale", "weight_zero_point")}
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        stored = compressor.compress(state, scheme)
        values = compressor.decompress(stored | {"weight_scale": stored["weight_scale"].float()}, scheme)["weight"]
        return {name.removesuffix("weight") + key: tensor for key, tensor in stored.items()}, values

    named = {f"group_{index}": scheme for index, scheme in enumerate(schemes.values())}
    config = QuantizationConfig(config_groups=named, format="mixed-precision", quantization_status="compressed")
    return quantise(source, root, config.model_dump(mode="json"), convert)


def _blocks(matrix, weights):
    """The matrix as [blocks down, rows, blocks across, columns], padded with zeros."""
    outputs, inputs = matrix.shape
    sides = {"tensor": (outputs, inputs), "channel": (1, inputs), "group": (1, weights.group_size)}
    rows, columns = weights.block_structure or sides[weights.strategy]
    padded = torch.nn.functional.pad(matrix, (0, -inputs % columns, 0, -outputs % rows))
    return padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))


def to_fp8(source, root, block=None, pattern=PROJECTIONS, scale_fmt="float"):
    """With transformers. Without a block, the tensors and the settings are those of Ministral 3."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    scheme = "dynamic" if block else "static"
    settings = {"quant_method": "fp8", "activation_scheme": scheme, "weight_block_size": block, "scale_fmt": scale_fmt}
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(**settings))

    def convert(name, tensor):
        if not re.search(pattern, name) or tensor.ndim < 2:
            return None
        stored = Fp8Quantize(quantizer).convert({name: tensor})
        scales = f"{name}_scale_inv"
        if not block and tensor.ndim == 2:
            stored[scales] = stored[scales].reshape(()).bfloat16()
            stored[name.removesuffix("weight") + "activation_scale"] = torch.tensor(0.5).bfloat16()
        return stored, Fp8Dequantize(quantizer)._dequantize_one(stored[name], stored[scales], torch.float32)

    return quantise(source, root, settings, convert)


def to_mxfp4(source, root):
    """Random codes, read by transformers. Its quantiser needs a GPU."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def convert(name, stack):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        experts, inputs, outputs = stack.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
        scales[0, :2] = torch.arange(2)[:, None]  # the least two, whose halves are subnormal
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values

    torch.manual_seed(0)
    return quantise(source, root, {"quant_method": "mxfp4"}, convert)
