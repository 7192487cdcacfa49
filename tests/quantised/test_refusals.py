"""Formats that Tercel does not read, and checkpoints that are damaged."""

import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tercel.core.errors import LoadError
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import read_config
from tercel.loader.formats import HEADER_ALLOWANCE, list_tensors
from tercel.loader.quantised.methods import join_quantised
from tercel.models.tensors import StoredTensor
from tests.mtp.checkpoints import edit_tensors
from tests.quantised.checkpoints import FIXTURES, edit_settings
from tests.support.tiny import edit_config

UP = "model.layers.0.mlp.up_proj"
FP8 = torch.float8_e4m3fn


def read_all(tensors):
    for tensor in tensors.values():
        assert tensor.read().shape == tensor.shape


def _compressed(weights=None, **settings):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights or {}}}, **settings}


GPTQ = {"quant_method": "gptq", "bits": 4}
SETTINGS = {
    "'bitsandbytes'": {"quant_method": "bitsandbytes", "load_in_4bit": True},
    "'modelopt NVFP4'": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "'no quant_method'": {"bits": 4},
    "must be an object": "awq",
    "version 'GEMV'": {"quant_method": "awq", "version": "GEMV"},
    "version 'marlin'": {"quant_method": "awq", "format": "marlin"},
    "backend 'llm-awq'": {"quant_method": "awq", "backend": "llm-awq"},
    r"8 - at `\$.bits`": {"quant_method": "awq", "bits": 8},
    "group_size must be positive": {"quant_method": "awq", "group_size": 0},
    r"missing required field `bits`": {"quant_method": "gptq"},
    r"5 - at `\$.dynamic\[...\].bits`": GPTQ | {"dynamic": {"+:.*": {"bits": 5}}},
    "format 'bitblas'": GPTQ | {"checkpoint_format": "bitblas"},
    "format 'gptq_p'": GPTQ | {"format": "gptq_p"},
    "format 'marlin'": GPTQ | {"is_marlin_format": True},
    "dynamic has more than 256": GPTQ | {"dynamic": {str(size): {"group_size": size} for size in range(1, 300)}},
    "config_groups has more than 256": _compressed(
        config_groups={str(size): {"weights": {"group_size": size}} for size in range(1, 300)}
    ),
    "disagree": GPTQ | {"format": "gptq", "checkpoint_format": "gptq_v2"},
    "pack_dtype": GPTQ | {"pack_dtype": "int16"},
    "rotation 'hadamard'": GPTQ | {"rotation": "hadamard"},
    "weight_scale_semantics": {"quant_method": "fp8", "weight_scale_semantics": "inverse"},
    "weight_block_size": {"quant_method": "fp8", "weight_block_size": [128, 0]},
    "in NVFP4": _compressed({"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}),
    "num_bits 6": _compressed({"num_bits": 6}),
    "'codebook'": _compressed({"type": "codebook"}),
    "needs a positive group_size": _compressed({"strategy": "group"}),
    "needs a block_structure": _compressed({"strategy": "block"}),
    "format 'marlin-24'": _compressed(format="marlin-24"),
    "format 'sparse-24-bitmask'": _compressed(sparsity_config={"format": "sparse-24-bitmask"}),
    "transform_config": _compressed(transform_config={"config_groups": {"u": {"type": "hadamard"}}}),
    "moe_sparsity_config": _compressed(moe_sparsity_config={"method": "prune"}),
}


@pytest.mark.parametrize("cause", SETTINGS)
def test_the_config_alone_is_refused(tmp_path, cause):
    shutil.copy(FIXTURES / "awq" / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=SETTINGS[cause])
    with pytest.raises(LoadError, match=f"config.json.*({cause})"):
        read_config(tmp_path)


def test_settings_elsewhere_are_refused_too(tmp_path):
    shutil.copy(FIXTURES / "awq" / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config={"bits": 4}, quantization={"bits": 4})
    with pytest.raises(LoadError, match="'MLX'"):
        read_config(tmp_path)
    edit_config(tmp_path, "quantization_config", "quantization")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    with pytest.raises(LoadError, match="'modelopt NVFP4'"):
        read_config(tmp_path)


# What a format stores in place of a matrix's `weight`, and its name in the refusal.
PARTS = [
    ({"weight": FP8}, "FP8"),
    ({"weight": FP8, "weight_scale": torch.float32, "input_scale": torch.float32}, "FP8 or int8"),
    ({"weight": torch.int8, "weight_scale": torch.bfloat16}, "FP8 or int8"),
    ({"weight": torch.uint8, "weight_scale": FP8, "weight_scale_2": torch.float32}, "NVFP4"),
    ({"weight_packed": torch.uint8, "weight_scale": FP8, "weight_global_scale": torch.float32}, "NVFP4"),
    ({"weight_packed": torch.int32, "weight_scale": torch.bfloat16}, "compressed-tensors"),
    ({"qweight": torch.int32, "qzeros": torch.int32, "scales": torch.float16}, "AWQ or GPTQ"),
    ({"weight": torch.uint8, "weight.absmax": torch.float32}, "bitsandbytes"),
    ({"weight": torch.int8, "SCB": torch.float32}, "bitsandbytes"),
    ({"weight": torch.int32, "scales": torch.float16, "biases": torch.float16}, "MLX"),
    ({"B": torch.int32, "s": torch.float16}, "Marlin"),
    ({"compressed": torch.float16, "bitmask": torch.uint8}, "a sparse packing"),
    ({"weight": torch.float16, "pre_quant_scale": torch.float16}, "smoothing scales"),
]


@pytest.mark.parametrize(("parts", "kind"), PARTS)
def test_tensors_are_named_when_the_config_is_silent(formats, tmp_path, parts, kind):
    def swap(tensors):
        shape = tensors.pop(f"{UP}.weight").shape
        tensors.update({f"{UP}.{part}": torch.zeros(shape).to(dtype) for part, dtype in parts.items()})

    folder = shutil.copytree(formats("awq").wide, tmp_path / "model")
    edit_tensors(folder, swap)
    with pytest.raises(LoadError, match=rf"{UP}.* \({kind}\)"):
        Checkpoint(folder)


def _change(suffix, change):
    """Change the first tensor whose name ends so. It is dropped if `change` returns None."""

    def edit(tensors):
        name = min(name for name in tensors if name.endswith(suffix) and "vision" not in name)
        changed = change(tensors.pop(name))
        if changed is not None:
            tensors[name] = changed.contiguous()

    return lambda folder: edit_tensors(folder, edit)


def _add(name, tensor):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.update({name: tensor}))


def _set(**changed):
    return lambda folder: edit_settings(folder, **changed)


def _drop(tensor):
    return None


ACTORDER = "compressed-tensors-actorder"
DAMAGE = [
    ("awq", _change(".qzeros", _drop), "qzeros is missing"),
    ("awq", _change(".qweight", torch.Tensor.long), "qweight is I64, not I32"),
    ("awq", _change(".qweight", torch.flatten), "qweight has shape .*, not 2 dimensions"),
    ("awq", _change(".scales", lambda scales: scales / 0), "scales is damaged"),
    ("awq", _set(group_size=32), r"scales has shape \[2, 128\], not \[4, 128\]"),
    ("awq", _add(f"{UP}.weight", torch.zeros(128, 128)), "up_proj.weight is stored both quantised and plain"),
    ("awq", _add("model.layers.0.mlp.act.scales", torch.ones(128)), "smoothing scales"),
    ("awq", _change("_proj.qweight", lambda codes: codes[:0]), r"qweight has shape \[0, 16\]"),
    ("gptq", _set(bits=8), r"qzeros has shape \[2, 8\], not \[2, 16\]"),
    ("gptq", _set(group_size=32), "qweight .* fits none of the config's bits and group_size"),
    ("gptq", _set(format="gptq_v2", checkpoint_format="gptq_v2"), "qzeros is not symmetric in the format 'gptq_v2'"),
    ("gptq", _change(".g_idx", _drop), "no g_idx beside it"),
    ("gptq", _change(".g_idx", lambda groups: groups + 1), "g_idx must put 64 inputs in each group from 0 to 1"),
    ("gptq", _change(".g_idx", lambda groups: groups * -(2**30)), "g_idx must put"),
    ("gptq", _change(".g_idx", lambda groups: groups[:64]), r"g_idx \[64\], fits none"),
    (ACTORDER, _change("_g_idx", _drop), "weight_g_idx is missing"),
    (ACTORDER, _change("_g_idx", torch.zeros_like), "weight_g_idx must put 32 inputs"),
    (ACTORDER, _change("_zero_point", _drop), "weight_zero_point is missing"),
    (ACTORDER, _change("_zero_point", torch.t), "weight_zero_point has shape"),
    (ACTORDER, _change("_shape", lambda shape: shape << 40), "weight_shape says"),
    (ACTORDER, _change("_shape", torch.neg), "weight_shape says"),
    ("llmcompressor", _change("o_proj.weight", torch.Tensor.float), "o_proj.weight_scale .* no quantization_config"),
    ("llmcompressor", _change("q_proj.weight_scale", lambda scale: scale.repeat(2)), r"weight_scale has shape \[2\]"),
    ("llmcompressor", _add("model.layers.0.self_attn.q_proj.weight_zero_point", torch.ones(1)), "FP8 with zero"),
    ("fp8", _change("_scale_inv", _drop), "weight_scale_inv is missing"),
    ("fp8", _change("_scale_inv", lambda scale: scale / 0), "weight_scale_inv is damaged"),
    ("mxfp4", _change("_scales", lambda scales: scales[1:]), "down_proj_scales has shape"),
    ("mxfp4", _change("_scales", lambda scales: scales.fill_(255)), "down_proj_scales is damaged"),
    ("mxfp4", _change("_blocks", lambda blocks: blocks[..., :8]), "down_proj_blocks has shape"),
    ("mxfp4", lambda folder: edit_config(folder, "quantization_config"), r"_blocks \(MXFP4\)"),
]


@pytest.mark.parametrize(("name", "damage", "cause"), DAMAGE, ids=[cause for _, _, cause in DAMAGE])
def test_damage_is_named(formats, tmp_path, name, damage, cause):
    folder = shutil.copytree(formats(name).small, tmp_path / "model")
    damage(folder)
    with pytest.raises(LoadError, match=cause):
        read_all(Checkpoint(folder).tensors)


VALUES = [None, True, 0, -1, 1, 2, 3, 4, 8, 16, 32, 2**62, 10**30, 0.5, "", "group", "float", [], [1, 1], {}, {"a": 1}]


def _mutate_settings(settings, rng):
    key = rng.choice(list(settings))
    if isinstance(settings[key], dict) and settings[key] and rng.random() < 0.9:
        return settings | {key: _mutate_settings(settings[key], rng)}
    rest = {other: value for other, value in settings.items() if other != key}
    return rest if rng.random() < 0.2 else rest | {key: rng.choice(VALUES)}


def _mutate_tensor(tensor, rng):
    array = tensor.read()
    shape = list(array.shape)
    match rng.randrange(4):
        case 0 if shape:
            shape[rng.randrange(len(shape))] = rng.choice([1, 2, 3, 7, 16, 64, 129])
        case 1:
            shape = rng.choice([shape[::-1], shape[1:], [*shape, 1], [2, *shape], [0]])
        case 2:
            array = np.frombuffer(rng.randbytes(array.nbytes), array.dtype)
        case _:
            return StoredTensor(tensor.shape, "I32", lambda: np.ones(shape, np.int32))
    array = np.resize(array, shape)
    return StoredTensor(array.shape, tensor.dtype, array.copy, array.__getitem__)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random scales overflow
def test_random_settings_and_tensors_load_or_are_refused(any_format):
    rng = random.Random(0)
    path = any_format.small / "config.json"
    beside = any_format.small / "quantize_config.json"
    settings = json.loads(path.read_text()).get("quantization_config")
    settings = settings or json.loads(beside.read_text()) | {"quant_method": "gptq"}
    whole = list_tensors(any_format.small / "model.safetensors")
    whole = {name: tensor for name, tensor in whole.items() if ".layers.0." in name and "_proj" in name}
    refused = 0
    for _ in range(120):
        tensors = dict(whole)
        name = rng.choice(list(tensors))
        changed = _mutate_settings(settings, rng) if rng.random() < 0.5 else settings
        if changed is settings:
            tensors[name] = _mutate_tensor(tensors[name], rng)
        try:
            read_all(join_quantised(tensors, {"quantization_config": changed}, path))
        except LoadError:
            refused += 1
    assert 0 < refused < 120


def test_a_damaged_header_is_read_or_refused(tmp_path):
    rng = random.Random(0)
    whole = (FIXTURES / "llmcompressor" / "model.safetensors").read_bytes()
    header_end = 8 + int.from_bytes(whole[:8], "little")
    file = tmp_path / "model.safetensors"
    for length in (0, 7, 8, header_end - 1, header_end, len(whole) - 1):
        file.write_bytes(whole[:length])
        with pytest.raises(LoadError, match=r"model\.safetensors is truncated or damaged"):
            list_tensors(file)
    refused = 0
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[rng.randrange(header_end)] = rng.choice(b'0189-[]{}",:eF\x00\xff')
        file.write_bytes(damaged)
        try:
            read_all(list_tensors(file))
        except LoadError:
            refused += 1
    assert 0 < refused < 400


def test_a_file_that_shrinks_after_it_is_listed_is_named(tmp_path):
    file = tmp_path / "model.safetensors"
    shutil.copyfile(FIXTURES / "awq" / "model.safetensors", file)
    tensors = list_tensors(file)
    assert tensors.keys() == load_file(file).keys()
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(LoadError, match="has changed since it was opened"):
        read_all(tensors)


_UNDER_A_CAP = """
import resource, sys
from pathlib import Path
import psutil
from tercel.core.errors import LoadError
from tercel.loader.formats import list_tensors

cap = psutil.Process().memory_info().vms + (256 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for file in sys.argv[1:]:
    try:
        list_tensors(Path(file))
        print("accepted")
    except LoadError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_oversized_headers_are_refused_under_a_memory_cap(tmp_path):
    def entry(shape, rest=b""):
        return b'{"a":{"dtype":"U8","data_offsets":[0,0],"shape":[%s]%s}}' % (shape, rest)

    many = HEADER_ALLOWANCE // 2 - 100
    headers = [
        (2**63, b"{}", "header claims"),
        (2 * HEADER_ALLOWANCE, b"{}", "header claims"),
        (None, b'{"a":' + b"[" * many + b"]" * many + b"}", "damaged"),
        (None, entry(b"0," * many + b"0"), "damaged"),
        (None, entry(b"0", b',"more":[' + b"0," * many + b"0]"), "damaged"),
        (None, b'{"__metadata__":{"a":[' + b"0," * many + b"0]}}", "damaged"),
        (None, b"{" + b",".join(b'"%x":0' % index for index in range(750_000)) + b"}", "damaged"),
        (None, entry(b"4294967296,4294967296"), "damaged"),
        (None, entry(b"1000000000000,0,8"), "the tensor a has shape"),
    ]
    files = [tmp_path / f"{index}.safetensors" for index in range(len(headers))]
    for file, (length, header, _) in zip(files, headers, strict=True):
        file.write_bytes((length or len(header)).to_bytes(8, "little") + header)
    done = subprocess.run([sys.executable, "-c", _UNDER_A_CAP, *files], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    for line, (_, _, cause) in zip(done.stdout.splitlines(), headers, strict=True):
        assert cause in line
        assert len(line) < 500


def test_a_wrong_setting_is_blamed_on_the_file_that_has_it(tmp_path):
    folder = shutil.copytree(FIXTURES / "autogptq", tmp_path / "model")
    (folder / "quantize_config.json").write_text('{"bits": "4"}')
    with pytest.raises(LoadError, match=r"model/quantize_config\.json: .*bits"):
        read_config(folder)


def test_a_clone_without_git_lfs_is_told_to_pull(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(LoadError, match="git lfs pull"):
        list_tensors(tmp_path / "model.safetensors")
