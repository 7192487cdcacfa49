"""A checkpoint's tensors before they are read, and what a family needs to bring them to the names that layers use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tercel.backends.base import StoredArray

StackIndex: TypeAlias = tuple[int, slice]  # a matrix of a stack, and some of its rows


@dataclass(frozen=True, slots=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it
    read: Callable[[], StoredArray]  # a checkpoint's FP8 matrices come as float32
    read_slice: Callable[[StackIndex], StoredArray] | None = None

    def rows(self, rows: range) -> "StoredTensor":
        """A run of the tensor's rows."""
        return StoredTensor((len(rows), *self.shape[1:]), self.dtype, lambda: self.read()[rows.start : rows.stop])

    def part(self, index: int, rows: range) -> "StoredTensor":
        """A run of the rows of one matrix in a stack. Reading it does not read the rest of the stack."""
        assert self.read_slice
        where = (index, slice(rows.start, rows.stop))
        return StoredTensor((len(rows), self.shape[2]), self.dtype, partial(self.read_slice, where))


Tensors: TypeAlias = dict[str, StoredTensor]


def respell(tensors: Tensors, spellings: Mapping[str, str]) -> Tensors:
    """Replace parts of the tensors' names, in the order of `spellings`."""
    for old, new in spellings.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def without(tensors: Tensors, *prefixes: str) -> Tensors:
    """Drop the tensors whose names start with any of the prefixes."""
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefixes)}
