"""Writes the checkpoints in `fixtures/` with each format's own tool. The tests do not run this.

    python -m tests.quantised.write_fixtures NAME [MODEL OUTPUT]

The tools' pins conflict with ours and with each other's, so run it in another environment, with the versions that
each `expected.json` lists. AutoAWQ installs a package called `tests`: delete that. With a MODEL, that one is
quantised, on this project's docs, in place of a tiny random Llama.

`expected.json` has a digest of each matrix as the tool's own code dequantises it. The scales are cast to float32
first, since the tools would round each product to the scales' 16 bits.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.quantised.checkpoints import FIXTURES, digest
from tests.support.tiny import write_model

TINY = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 96,
    "pad_token_id": 0,
    "eos_token_id": 0,
}
KEPT = ("config.json", "quantize_config.json", "model.safetensors")


def calibration(source):
    if json.loads((source / "config.json").read_text())["vocab_size"] == TINY["vocab_size"]:
        return torch.randint(1, TINY["vocab_size"], (8, 64))
    text = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    return torch.tensor(AutoTokenizer.from_pretrained(source).encode(text)[:1024]).reshape(4, 256)


def autoawq(source, output):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(str(source), device_map="cpu")
    settings = {"q_group_size": 64, "w_bit": 4, "zero_point": True, "version": "GEMM"}
    model.quantize(None, settings, calib_data=calibration(source).tolist(), max_calib_seq_len=256)
    model.save_quantized(str(output))
    tensors = load_file(output / "model.safetensors")
    modules = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
    parts = {name: [tensors[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales")] for name in modules}
    return {name: dequantize_gemm(*packed, scales.float(), 4, 64).T for name, (*packed, scales) in parts.items()}


def gptqmodel(source, output, **settings):
    os.environ |= {"GPTQMODEL_CPU_WORKERS": "2", "GPTQMODEL_DISABLE_PACK_EXT": "1"}
    torch.compiler.set_stance("force_eager")
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    model = GPTQModel.load(str(source), QuantizeConfig(device="cpu", offload_to_disk=False, **settings))
    if not settings["sym"]:  # a row without negative weights has zero points of 0, which version 1 cannot store plainly
        for name, matrix in model.model.named_parameters():
            if name.endswith("_proj.weight"):
                matrix.data[1] = matrix.data[1].abs() + 0.5
    rows = [{"input_ids": row[None], "attention_mask": torch.ones_like(row)[None]} for row in calibration(source)]
    model.quantize(rows, backend=BACKEND.TORCH)
    model.save(str(output))
    loaded = GPTQModel.load(str(output), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model.float()
    return {name: module.dequantize_weight().T for name, module in loaded.named_modules() if hasattr(module, "qweight")}


def autogptq(source, output):
    """Its solver and its layer, laid out as its early releases did: every layer has a bias, and the config is apart."""
    import importlib.util
    import types

    package = sys.modules["auto_gptq"] = types.ModuleType("auto_gptq_without_its_models")  # which need transformers 4
    package.__path__ = [str(Path(importlib.util.find_spec("autogptq_cuda_64").origin).with_name("auto_gptq"))]
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    torch.cuda.synchronize = lambda: None  # its solver calls this on any device
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    tensors = load_file(source / "model.safetensors")
    matrices = {}
    for name, linear in model.named_modules():
        if not name.endswith("_proj"):
            continue
        solver = GPTQ(linear)
        solver.quantizer.configure(4, perchannel=True, sym=False, mse=False)
        hook = linear.register_forward_hook(lambda _, inputs, out, solver=solver: solver.add_batch(inputs[0], out))
        model(calibration(source))
        hook.remove()
        scales, zeros, groups = solver.fasterquant(group_size=32, actorder=True)
        layer = QuantLinear(4, 32, linear.in_features, linear.out_features, bias=True)
        layer.pack(linear.half(), scales, zeros, groups)
        linear.float()
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{part}": tensor.clone() for part, tensor in layer.state_dict().items()}
        matrices[name] = layer.float()(torch.eye(linear.in_features)).T
    shutil.copytree(source, output)
    save_file(tensors, output / "model.safetensors", metadata={"format": "pt"})
    settings = {"bits": 4, "group_size": 32, "desc_act": True, "sym": False, "true_sequential": True}
    (output / "quantize_config.json").write_text(json.dumps(settings))
    return matrices


def llmcompressor(source, output, groups):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier

    schemes = {name: preset_name_to_scheme(name, [target]) for name, target in groups.items()}
    integers = {name: scheme for name, scheme in schemes.items() if scheme.weights.type == "int"}
    floats = {name: scheme for name, scheme in schemes.items() if name not in integers}
    for scheme in integers.values():
        if scheme.weights.group_size:
            scheme.weights.group_size = 64
    recipe = [GPTQModifier(config_groups=integers, ignore=["lm_head"])]
    if floats:
        kv = {"num_bits": 8, "type": "float", "strategy": "tensor"}
        recipe.append(QuantizationModifier(config_groups=floats, kv_cache_scheme=kv))
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    rows = Dataset.from_dict({"input_ids": calibration(source).tolist()})
    oneshot(model=model, processor=AutoTokenizer.from_pretrained(source), dataset=rows, recipe=recipe)
    model.save_pretrained(output, save_compressed=True)
    tensors = load_file(output / "model.safetensors")
    matrices = {}
    for name, module in model.named_modules():
        scheme = getattr(module, "quantization_scheme", None)
        if isinstance(scheme, QuantizationScheme) and scheme.weights:
            compressor = BaseCompressor.get_value_from_registry(scheme.format)
            matrices[name] = compressor.decompress(_state(tensors, name), scheme)["weight"]
    return matrices


def compressed_tensors_actorder(source, output):
    """Act-order by groups, which releases after 0.14 no longer write."""
    from compressed_tensors.compressors import ModelCompressor, PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16).requires_grad_(False)
    weights = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 32, "actorder": "group"}
    group = {"targets": ["Linear"], "weights": weights}
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"]))
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "weight_g_idx")}
    for module in modules.values():
        arguments = module.quantization_scheme.weights
        module.weight_g_idx.copy_(torch.randperm(module.in_features) // 32)
        grouped = module.weight[:, module.weight_g_idx.argsort()].unflatten(1, (-1, 32))
        scales, zero_points = calculate_qparams(grouped.amin(2), grouped.amax(2), arguments)
        module.weight_scale.copy_(scales)
        module.weight_zero_point.copy_(zero_points)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(output)
    compressor.update_config(output)
    tensors = load_file(output / "model.safetensors")
    return {
        name: PackedQuantizationCompressor().decompress_weight(_state(tensors, name), arguments) for name in modules
    }


def _state(tensors, module):
    state = {name.removeprefix(f"{module}."): tensor for name, tensor in tensors.items() if name.startswith(module)}
    return state | {"weight_scale": state["weight_scale"].float()}


_DYNAMIC = {
    "+:.*up_proj": {"bits": 8, "group_size": 64},
    "+:.*gate_proj": {"bits": 2},
    "+:.*down_proj": {"bits": 3, "group_size": 128},
    "+:.*v_proj": {"group_size": 16},
    "+:.*q_proj": {"group_size": -1},
    "-:.*k_proj": {},
}
_MIXED = {"bits": 4, "group_size": 32, "dynamic": _DYNAMIC}
_GROUPS = {"W4A16_ASYM": "re:.*(gate|up)_proj", "W8A16": "re:.*down_proj", "W8A8": "re:.*o_proj", "FP8": "re:.*q_proj"}
# The packages that matter, and the writer.
WRITERS = {
    "awq": (["autoawq"], autoawq),
    "autogptq": (["auto-gptq"], autogptq),
    "gptq": (["gptqmodel"], partial(gptqmodel, bits=4, group_size=64, sym=True, desc_act=True)),
    "gptq-mixed": (["gptqmodel"], partial(gptqmodel, **_MIXED, sym=False, desc_act=True, lm_head=True)),
    "gptq-v2": (
        ["gptqmodel"],
        partial(gptqmodel, **_MIXED, sym=True, desc_act=False, act_group_aware=False, format="gptq_v2"),
    ),
    "llmcompressor": (["llmcompressor", "compressed-tensors"], partial(llmcompressor, groups=_GROUPS)),
    "compressed-tensors-actorder": (["compressed-tensors"], compressed_tensors_actorder),
}


def main(name, model=None, output=None):
    torch.manual_seed(0)
    packages, write = WRITERS[name]
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(model) if model else write_model(Path(scratch, "source"), dtype="float16", **TINY)
        written = Path(output or Path(scratch, "written"))
        source, written = source.resolve(), written.resolve()
        with contextlib.chdir(scratch):  # GPTQModel leaves its logs here
            matrices = write(source, written)
        assert all(matrix.dtype == torch.float32 for matrix in matrices.values())
        folder = written if output else FIXTURES / name
        if not output:
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(written, folder, ignore=lambda _, files: set(files) - set(KEPT))
    digests = {f"{module}.weight": digest(matrix.detach().numpy()) for module, matrix in matrices.items()}
    expected = {"tools": {package: version(package) for package in packages}, "digests": digests}
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
