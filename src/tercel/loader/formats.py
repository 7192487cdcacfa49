"""Lists the tensors in a file of weights: safetensors, or what torch saved."""

from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from tercel.backends.base import StoredArray
from tercel.core.errors import LoadError
from tercel.loader.fp8 import FP8, CodeReader
from tercel.models.tensors import StackIndex, StoredTensor, Tensors

if TYPE_CHECKING:
    import torch

_TORCH_DTYPES = {"torch.bfloat16": "BF16", "torch.float16": "F16", "torch.float32": "F32"}


def list_tensors(file: Path) -> Tensors:
    if not file.exists():
        raise LoadError(f"the weight file {file} is missing")
    return _list_safetensors(file) if file.suffix == ".safetensors" else _list_pickled(file)


def load_pickled(file: Path) -> object:
    """Read a file that torch saved, without running any code in it."""
    try:
        import torch
    except ModuleNotFoundError as error:
        raise LoadError(f"reading {file} needs PyTorch: install Tercel with its `torch` extra") from error
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged archive raises many kinds
        raise LoadError(f"{file} is truncated, damaged, or holds more than tensors ({type(error).__name__})") from error


def _list_safetensors(file: Path) -> Tensors:
    try:
        # Pages of a mapped file would count as our memory, on top of the packed copy.
        handle = safe_open(file, "numpy", backend="pread")
    except (SafetensorError, OSError) as error:
        raise LoadError(f"{file} is truncated or damaged: {error}") from error
    slices = {name: handle.get_slice(name) for name in handle.keys()}  # noqa: SIM118 (not a dict)
    codes = CodeReader(file) if any(part.get_dtype() == FP8 for part in slices.values()) else None
    tensors = {}
    for name, part in slices.items():
        dtype = part.get_dtype()
        read = partial(codes.read if codes and dtype == FP8 else handle.get_tensor, name)
        tensors[name] = StoredTensor(tuple(part.get_shape()), dtype, read, partial(_read_slice, file, name))
    return tensors


def _read_slice(file: Path, name: str, where: StackIndex) -> StoredArray:
    # `pread` would read the whole tensor for each slice. This mapping is gone again at once.
    with safe_open(file, "numpy") as handle:
        array: StoredArray = handle.get_slice(name)[where]
    return array


def _list_pickled(file: Path) -> Tensors:
    state = load_pickled(file)
    if not isinstance(state, dict) or not all(hasattr(tensor, "shape") for tensor in state.values()):
        raise LoadError(f"{file} is not a dictionary of tensors")
    tensors = {}
    for name, tensor in state.items():
        dtype = str(tensor.dtype)
        read = partial(_from_torch, tensor)
        tensors[name] = StoredTensor(tuple(tensor.shape), _TORCH_DTYPES.get(dtype, dtype), read, read_slice=read)
    return tensors


def _from_torch(tensor: "torch.Tensor", where: StackIndex | EllipsisType = ...) -> StoredArray:
    part = tensor[where].detach()
    if str(part.dtype) == "torch.bfloat16":
        return np.asarray(part.float().numpy(), dtype=ml_dtypes.bfloat16, order="C")
    return np.ascontiguousarray(part.numpy())
