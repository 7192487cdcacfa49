"""Finds how a checkpoint is quantised, and hands it to that method's reader or refuses it by name."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from tercel.core.errors import LoadError
from tercel.loader.folders import read_json
from tercel.models.settings import Settings
from tercel.models.tensors import Tensors

if TYPE_CHECKING:
    from tercel.loader.quantised.readers import Method

# Files in which older tools keep their settings, and the method that each implies.
_FILES_BESIDE = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_ADVICE = "use AWQ, GPTQ, compressed-tensors, FP8, MXFP4 or GGUF, or the original with --quantization"

# Scales for quantising activations and KV. They are dropped, since Tercel rounds those in its own way or not at all.
_ACTIVATION_SCALES = re.compile(r"(\.|_proj_)(input|output|activation|q|k|v|kv|prob)_(scale|zero_point)$")
# Suffixes of tensor names that reveal an unsupported format. The first match counts, since a format may have several.
_UNSUPPORTED = {
    ".weight_scale_2": "NVFP4",
    ".weight_global_scale": "NVFP4",
    ".weight.absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
    "_proj.biases": "MLX",
    "_proj.B": "Marlin",
    "_proj.B_24": "Marlin",
    "_proj.bitmask": "a sparse packing",
    "_proj.meta": "a sparse packing",
    ".q_weight": "EXL2",
    ".trellis": "EXL3",
    ".pre_quant_scale": "smoothing scales",
    ".smooth_scale": "smoothing scales",
    ".act.scales": "smoothing scales",
}
# Suffixes that reveal a quantised tensor which no reader has taken, because the config does not describe it.
_UNDESCRIBED = {
    ".weight_packed": "compressed-tensors",
    ".qweight": "AWQ or GPTQ",
    "_proj_blocks": "MXFP4",
    ".weight_scale": "FP8 or int8",
    ".weight_scale_inv": "FP8",
    "_proj.scales": "MLX",
}


def read_method(config: Settings, path: Path) -> "Method | None":
    """How the config at `path` says that the weights are quantised. Refuses what cannot be read."""
    settings, origin = _find_settings(config, path)
    if not settings:
        return None
    from tercel.loader.quantised import readers  # they need msgspec, which scripts/check-gpu runs without

    name = _method_name(settings, config)
    if name not in readers.METHODS:
        raise LoadError(f"{origin}: checkpoints that are quantised with {name[:80]!r} are not supported; {_ADVICE}")
    try:
        return readers.configure(name, settings)
    except LoadError as error:
        raise LoadError(f"{origin}: in its {name} quantization_config: {error}") from error


def join_quantised(tensors: Tensors, config: Settings, path: Path) -> Tensors:
    """Put one matrix in place of each set of tensors that stands for one. `path` is that of the config."""
    method = read_method(config, path)
    refuse_unsupported(tensors, path.parent)
    if method:
        tensors = {name: tensor for name, tensor in tensors.items() if not _ACTIVATION_SCALES.search(name)}
        try:
            method.join(tensors)
        except LoadError as error:
            raise LoadError(f"{path.parent}: {error}") from error
    unscaled = (name for name, tensor in tensors.items() if tensor.dtype == "F8_E4M3" and not tensor.quantised)
    if found := _find_mark(tensors, _UNDESCRIBED) or next((f"the tensor {name} (FP8)" for name in unscaled), None):
        raise LoadError(f"{path.parent} has {found}, which no quantization_config in {path.name} describes")
    return tensors


def refuse_unsupported(names: Iterable[str], folder: Path) -> None:
    """Refuse a format that shows in the names of the tensors, whatever the config says."""
    if found := _find_mark(names, _UNSUPPORTED):
        raise LoadError(f"{folder} has {found}, which is not supported; {_ADVICE}")


def is_empty_bias(name: str, tensors: Tensors) -> bool:
    """Whether a tensor is a bias of zeros. AutoGPTQ stores one for each matrix, even if the model has no biases."""
    return name.endswith(".bias") and not tensors[name].read().any()


def _find_settings(config: Settings, path: Path) -> tuple[Settings, str]:
    """Return the settings, and the files that they come from."""
    text_config = config.get("text_config")
    sections = [config, text_config] if isinstance(text_config, dict) else [config]
    found = (section.get(key) for section in sections for key in ("quantization_config", "compression_config"))
    settings: object = next(filter(None, found), {})
    if not isinstance(settings, dict):
        raise LoadError(f"{path}: quantization_config must be an object")
    for file, method in _FILES_BESIDE.items():
        beside = path.with_name(file)
        # The file is read even if config.json has settings for its method, since those may leave out the packing.
        if path.name == "config.json" and (not settings or settings.get("quant_method") == method) and beside.exists():
            older = read_json(beside)
            nested = older.get("quantization")
            origin = f"{path}, with {file}" if settings else str(beside)
            return {"quant_method": method} | (nested if isinstance(nested, dict) else older) | settings, origin
    return settings, str(path)


def _method_name(settings: Settings, config: Settings) -> str:
    name = str(settings.get("quant_method") or "").lower()
    if name in ("", "modelopt") and "quant_algo" in settings:
        algorithm = settings["quant_algo"]
        return "fp8" if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN") else f"modelopt {algorithm}"
    return name or ("MLX" if "quantization" in config else "no quant_method")


def _find_mark(names: Iterable[str], marks: dict[str, str]) -> str | None:
    marked = [name for name in names if name.endswith(tuple(marks))]
    found = (f"the tensor {name} ({kind})" for mark, kind in marks.items() for name in marked if name.endswith(mark))
    return next(found, None)
