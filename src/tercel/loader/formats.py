"""Lists the tensors in a file of weights: safetensors, or what torch saved."""

import json
import math
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from tercel.backends.base import StoredArray
from tercel.core.errors import LoadError
from tercel.models.tensors import StackIndex, StoredTensor, Tensors

if TYPE_CHECKING:
    import torch

# A parsed header takes many times its size in memory, so only a large file may have a large header.
HEADER_ALLOWANCE = 8 << 20  # bytes, which is room for some 60,000 tensors
_HEADER_SHARE = 0.01  # of the file, on top of the allowance
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MAX_DIMENSIONS = 8
_LFS_POINTER = b"version https://git-lfs"

# The keys are safetensors' names. torch names these types as NumPy does.
_NUMPY_DTYPES = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "BOOL": np.bool_,
    "I8": np.int8,
    "I16": np.int16,
    "I32": np.int32,
    "I64": np.int64,
    "U8": np.uint8,
    "U16": np.uint16,
    "U32": np.uint32,
    "U64": np.uint64,
}
_TORCH_DTYPES = {f"torch.{np.dtype(kind)}": name for name, kind in _NUMPY_DTYPES.items() if "F8" not in name}


class _Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def list_tensors(file: Path) -> Tensors:
    if not file.exists():
        raise LoadError(f"the weight file {file} is missing")
    refuse_lfs_pointer(file)
    return _list_safetensors(file) if file.suffix == ".safetensors" else _list_pickled(file)


def refuse_lfs_pointer(file: Path) -> None:
    """A clone that was made without Git LFS has a few lines of text in place of each large file."""
    with suppress(OSError), file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise LoadError(f"{file} is only a Git LFS pointer: run `git lfs pull` in its folder")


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
        start, entries = _read_header(file)
        safe_open(file, "numpy", backend="pread")  # checks that the entries fill the file exactly
    except (SafetensorError, OSError, ValueError, RecursionError) as error:
        raise LoadError(f"{file} is truncated or damaged: {str(error)[:200]}") from error
    tensors = {}
    for name, entry in entries.items():
        if len(entry.shape) > 1 and 0 in entry.shape:  # its other dimensions could be huge, at no cost in bytes
            raise LoadError(f"{file} is damaged: the tensor {name} has shape {list(entry.shape)}")
        read = partial(_read, file, name, entry, start)
        tensors[name] = StoredTensor(entry.shape, entry.dtype, read, read_slice=read)
    return tensors


def _read_header(file: Path) -> tuple[int, dict[str, _Entry]]:
    """Return where the data starts, and each tensor's entry."""
    limit = min(HEADER_ALLOWANCE + int(_HEADER_SHARE * file.stat().st_size), _MAX_HEADER_BYTES)
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > limit:
            raise ValueError(f"its header claims {length} bytes, and the limit for a file of its size is {limit}")
        header = json.loads(stream.read(length).decode())
    if not isinstance(header, dict):
        raise ValueError("its header is not an object")
    # The safetensors library checks this too, but only after building a tree many times the size of the header.
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata is not text")
    return 8 + length, {name: _read_entry(name, entry) for name, entry in header.items()}


def _read_entry(name: str, entry: object) -> _Entry:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(end)], **others}:
            if not others and len(shape) <= _MAX_DIMENSIONS and all(isinstance(size, int) for size in shape):
                return _Entry(dtype, tuple(shape), (start, end))
    raise ValueError(f"the entry of {name} is malformed")


def _read(file: Path, name: str, entry: _Entry, start: int, where: StackIndex | None = None) -> StoredArray:
    """Read a tensor, or some rows of one matrix in a stack.

    The safetensors library cannot do this: it has no NumPy type for FP8, and it reads a slice only by mapping the file,
    whose pages would count as our memory.
    """
    if entry.dtype not in _NUMPY_DTYPES:
        raise LoadError(f"the tensor {name} in {file} is {entry.dtype}, which is not supported")
    dtype = np.dtype(_NUMPY_DTYPES[entry.dtype])
    shape = entry.shape
    offset = start + entry.data_offsets[0]
    if where:
        index, wanted = where
        rows = range(shape[1])[wanted]
        offset += (index * shape[1] + rows.start) * math.prod(shape[2:]) * dtype.itemsize
        shape = (len(rows), *shape[2:])
    try:
        return np.fromfile(file, dtype, math.prod(shape), offset=offset).reshape(shape)
    except (OSError, ValueError) as error:
        raise LoadError(f"{file} has changed since it was opened: the tensor {name} cannot be read") from error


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
