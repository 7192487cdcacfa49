"""A checkpoint's tensors before they are read, and what a family needs to bring them to the names that layers use."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from tercel.backends.base import StoredArray
from tercel.backends.coded import CodedMatrix, Coding
from tercel.core.errors import LoadError

StackIndex: TypeAlias = tuple[int, slice]  # a matrix of a stack, and some of its rows


@dataclass(frozen=True, slots=True)
class StoredCodes:
    """The codes of a matrix that is already quantised."""

    coding: Coding
    read: Callable[[], CodedMatrix]


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor of a file, or a view of one. Only `read` touches the file, and it returns a contiguous array."""

    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it, or else the name of a quantised type
    read: Callable[[], StoredArray]  # a quantised tensor comes as float32
    read_slice: Callable[[StackIndex], StoredArray] | None = None
    quantised: bool = False
    codes: StoredCodes | None = None  # None if no kernel can run it quantised, so that it is read as floats

    @staticmethod
    def coded(shape: tuple[int, int], dtype: str, coding: Coding, read: Callable[[], CodedMatrix]) -> "StoredTensor":
        """A matrix that the integer kernels can run as it is."""
        return StoredTensor(shape, dtype, lambda: read().widen(), quantised=True, codes=StoredCodes(coding, read))

    def rows(self, rows: Sequence[int]) -> "StoredTensor":
        """Some of the tensor's rows, in the given order."""
        if codes := self.codes:
            shape = (len(rows), self.shape[1])
            return self.coded(shape, self.dtype, codes.coding, lambda: codes.read().rows(_index(rows)))
        return self._view((len(rows), *self.shape[1:]), lambda: _pick(self.read(), rows))

    def columns(self, columns: Sequence[int]) -> "StoredTensor":
        """Some of the matrix's columns, in the given order. It stays quantised only if all columns are taken."""
        if (codes := self.codes) and sorted(columns) == list(range(self.shape[1])):
            shape = (self.shape[0], len(columns))
            return self.coded(shape, self.dtype, codes.coding, lambda: codes.read().permuted(columns))
        return self.transposed(columns).transposed(range(self.shape[0]))

    def transposed(self, columns: Sequence[int]) -> "StoredTensor":
        """The matrix whose rows are these columns of this one."""
        return self._view((len(columns), self.shape[0]), lambda: _pick(self.read().T, columns))

    def plus_one(self) -> "StoredTensor":
        """The real weights of a norm that is stored as its offset from 1. In bfloat16, the sum would lose bits."""
        if self.dtype not in ("BF16", "F16", "F32"):
            return self  # the loader refuses it by its type
        return StoredTensor(self.shape, "F32", lambda: self.read().astype(np.float32) + np.float32(1))

    def part(self, index: int, rows: range) -> "StoredTensor":
        """A run of the rows of one matrix in a stack. Reading it does not read the rest of the stack."""
        assert self.read_slice
        where = (index, slice(rows.start, rows.stop))
        return self._view((len(rows), self.shape[2]), partial(self.read_slice, where))

    def _view(self, shape: tuple[int, ...], read: Callable[[], StoredArray]) -> "StoredTensor":
        return StoredTensor(shape, self.dtype, read, quantised=self.quantised)


Tensors: TypeAlias = dict[str, StoredTensor]


def respell(tensors: Tensors, spellings: Mapping[str, str]) -> Tensors:
    """Replace parts of the tensors' names, in the order of `spellings`."""
    for old, new in spellings.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def without(tensors: Tensors, *prefixes: str) -> Tensors:
    """Drop the tensors whose names start with any of the prefixes."""
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefixes)}


def with_real_norms(tensors: Tensors, *suffixes: str) -> Tensors:
    """Add 1 to the tensors whose names end in any of the suffixes."""
    return {name: tensor.plus_one() if name.endswith(suffixes) else tensor for name, tensor in tensors.items()}


def split_fused(tensors: Tensors, fused: str, parts: Mapping[str, Sequence[int]]) -> Tensors:
    """Cut every projection called `fused`, and its bias, into projections that have the given rows of it."""
    outputs = sum(map(len, parts.values()))
    kept: Tensors = {}
    cut: Tensors = {}
    for name, tensor in tensors.items():
        owner, found, kind = name.rpartition(f".{fused}.")
        if not found or kind not in ("weight", "bias"):
            kept[name] = tensor
            continue
        if tensor.shape[:1] != (outputs,):
            raise LoadError(f"the tensor {name} has shape {list(tensor.shape)}, but the config gives it {outputs} rows")
        cut |= {f"{owner}.{part}.{kind}": tensor.rows(rows) for part, rows in parts.items()}
    if twice := kept.keys() & cut.keys():
        raise LoadError(f"the tensor {min(twice)} is stored both alone and as a part of {fused}")
    return kept | cut


def unstack_transposed(tensors: Tensors, stack: str, parts: Mapping[str, slice]) -> Tensors:
    """Cut every stack `experts.<stack>` of [experts, inputs, outputs] into matrices that have the given outputs."""
    unstacked: Tensors = {}
    for name, tensor in tensors.items():
        if not name.endswith(f".experts.{stack}") or len(tensor.shape) != 3:
            unstacked[name] = tensor
            continue
        experts, inputs, outputs = tensor.shape
        for index in range(experts):
            matrix = tensor.part(index, range(inputs))
            for part, columns in parts.items():
                unstacked[f"{name.removesuffix(stack)}{index}.{part}.weight"] = matrix.transposed(
                    range(outputs)[columns]
                )
    return unstacked


def _pick(array: StoredArray, rows: Sequence[int]) -> StoredArray:
    return np.ascontiguousarray(array[_index(rows)])


def _index(rows: Sequence[int]) -> slice | list[int]:
    # A slice of a contiguous array needs no copy.
    return slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) and rows.step > 0 else list(rows)
