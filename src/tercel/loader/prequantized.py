"""Tells a checkpoint that is already quantised by its tensors, since not every config mentions it."""

from collections.abc import Collection
from pathlib import Path

from tercel.core.errors import LoadError

# How the name of a tensor ends that only a format has. The first match counts, as a format may have later ones too.
_MARKS = {
    ".weight_scale_2": "NVFP4",
    ".weight_global_scale": "NVFP4",
    ".weight_packed": "compressed-tensors",
    ".weight_scale": "FP8 or int8 with a scale for each tensor or row",
    ".qweight": "AWQ or GPTQ",
    ".weight.absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
    "_proj.scales": "MLX",
}


def refuse_prequantized(tensors: Collection[str], folder: Path) -> None:
    """Name the format, where loading would only find a tensor that is missing or misshapen."""
    for mark, kind in _MARKS.items():
        name = next((name for name in tensors if name.endswith(mark)), None)
        if name:
            raise LoadError(
                f"{folder} has the tensor {name}, so it is already quantised ({kind}). "
                "Only block FP8 is supported; use the original with --quantization"
            )
