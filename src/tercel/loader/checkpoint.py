"""The tensors of a checkpoint, read one at a time."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tercel.core.errors import LoadError
from tercel.loader.expert_layouts import in_common_layout
from tercel.loader.fp8 import FP8, SCALES, CodeReader, block_size, widen
from tercel.loader.hub import read_json, weight_files

_TORCH_DTYPES = {"torch.bfloat16": "BF16", "torch.float16": "F16", "torch.float32": "F32"}
# A multimodal checkpoint is read as its text model alone.
_TEXT_MODEL = "model.language_model."
_OTHER_MODALITIES = tuple(
    f"model.{part}." for part in ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")
)


@dataclass(frozen=True, slots=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it
    read: Callable[[], NDArray[Any]]  # a checkpoint's FP8 matrices come as float32
    read_slice: Callable[[Any], NDArray[Any]] | None = None

    def part(self, index: int, first_row: int, rows: int) -> "StoredTensor":
        """Some rows of one matrix in a stack, which are read without the rest."""
        assert self.read_slice
        where = (index, slice(first_row, first_row + rows))
        return StoredTensor((rows, self.shape[2]), self.dtype, partial(self.read_slice, where))


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = weight_files(folder)
        if not self.files:
            raise LoadError(f"{folder} has no weights: model.safetensors is missing")
        stored: dict[str, StoredTensor] = {}
        for file in self.files:
            if not file.exists():
                raise LoadError(f"the weight file {file} is missing")
            stored |= _list_safetensors(file) if file.suffix == ".safetensors" else _list_pickled(file)
        stored = {name: tensor for name, tensor in stored.items() if not name.startswith(_OTHER_MODALITIES)}
        _apply_scales(stored, folder)
        self.tensors: dict[str, StoredTensor] = {}
        for name, tensor in stored.items():
            self.tensors.update(in_common_layout(name.replace(_TEXT_MODEL, "model."), tensor))

    @property
    def elements(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    def rename(self, rule: Callable[[str], str]) -> None:
        """Bring the names of another layout to ours."""
        renamed = {rule(name): tensor for name, tensor in self.tensors.items()}
        if len(renamed) < len(self.tensors):
            raise LoadError(f"{self.folder} holds the same tensor under two names")
        self.tensors = renamed

    def split_off(self, belongs: Callable[[str], bool]) -> "Checkpoint":
        """Move some tensors into a checkpoint of their own, over the same files."""
        part = copy.copy(self)
        part.tensors = {name: self.tensors.pop(name) for name in list(self.tensors) if belongs(name)}
        return part

    def find(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        tensor = self.tensors.get(name)
        if tensor is None:
            raise LoadError(f"the tensor {name} is missing from {self.folder}")
        if tensor.shape != shape:
            raise LoadError(f"the tensor {name} in {self.folder} has shape {list(tensor.shape)}, not {list(shape)}")
        return tensor


def load_pickled(file: Path) -> Any:
    """Read a file that torch saved, without running any code in it."""
    try:
        import torch
    except ModuleNotFoundError as error:
        raise LoadError(f"reading {file} needs PyTorch: install Tercel with its `torch` extra") from error
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged archive raises many kinds
        raise LoadError(f"{file} is truncated, damaged, or holds more than tensors ({type(error).__name__})") from error


def _apply_scales(tensors: dict[str, StoredTensor], folder: Path) -> None:
    """Join each FP8 matrix with its scales."""
    names = [name for name, tensor in tensors.items() if tensor.dtype == FP8]
    path = folder / "config.json"
    block = block_size(read_json(path), path) if names else None
    for name in names:
        codes = tensors[name]
        scales = tensors.pop(name + SCALES, None)
        if block is None:
            raise LoadError(f"the tensor {name} is FP8, but {path} has no quantization_config")
        if len(codes.shape) != 2:
            raise LoadError(f"the tensor {name} in {folder} is FP8, which is supported only for single matrices")
        grid = [-(-size // step) for size, step in zip(codes.shape, block, strict=True)]
        if scales is None or list(scales.shape) != grid or scales.dtype not in _TORCH_DTYPES.values():
            raise LoadError(f"{folder} needs the tensor {name}{SCALES}, with shape {grid}, in fp32, bf16 or fp16")
        tensors[name] = StoredTensor(codes.shape, FP8, partial(_read_scaled, codes, scales, block))


def _read_scaled(codes: StoredTensor, scales: StoredTensor, block: tuple[int, int]) -> NDArray[Any]:
    return widen(codes.read(), scales.read(), block)


def _list_safetensors(file: Path) -> dict[str, StoredTensor]:
    try:
        # Pages of a mapped file would count as our memory, on top of the packed copy.
        handle = safe_open(file, "numpy", backend="pread")
    except (SafetensorError, OSError) as error:
        raise LoadError(f"{file} is truncated or damaged: {error}") from error
    slices = {name: handle.get_slice(name) for name in handle.keys()}  # noqa: SIM118 (not a dict)
    codes = CodeReader(file) if any(part.get_dtype() == FP8 for part in slices.values()) else None
    return {
        name: StoredTensor(
            tuple(part.get_shape()),
            part.get_dtype(),
            partial(codes.read if codes and part.get_dtype() == FP8 else handle.get_tensor, name),
            partial(_read_slice, file, name),
        )
        for name, part in slices.items()
    }


def _read_slice(file: Path, name: str, where: Any) -> NDArray[Any]:
    # `pread` would read the whole tensor for each slice. This mapping is gone again at once.
    with safe_open(file, "numpy") as handle:
        array: NDArray[Any] = handle.get_slice(name)[where]
    return array


def _list_pickled(file: Path) -> dict[str, StoredTensor]:
    state = load_pickled(file)
    if not isinstance(state, dict) or not all(hasattr(tensor, "shape") for tensor in state.values()):
        raise LoadError(f"{file} is not a dictionary of tensors")
    return {
        name: StoredTensor(
            tuple(tensor.shape),
            _TORCH_DTYPES.get(str(tensor.dtype), str(tensor.dtype)),
            partial(_from_torch, tensor),
            partial(_from_torch, tensor),
        )
        for name, tensor in state.items()
    }


def _from_torch(tensor: Any, where: Any = ...) -> NDArray[Any]:
    tensor = tensor[where]
    if str(tensor.dtype) == "torch.bfloat16":
        return np.asarray(tensor.detach().float().numpy(), dtype=ml_dtypes.bfloat16, order="C")
    return np.ascontiguousarray(tensor.detach().numpy())
