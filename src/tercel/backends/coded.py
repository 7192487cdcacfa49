"""Matrices that are already quantised. Every file format is read into this one form, with its values unchanged.

A weight is `scale * multiplier * level`, plus `minimum * minimum multiplier` if the coding has minimums.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tercel.backends.base import FloatFormat, Floats, Ints, StoredArray

Offsets: TypeAlias = Literal["none", "minimums", "zero_points"]


@dataclass(frozen=True, slots=True)
class Coding:
    """How codes stand for weights. A code's level is `code - 2 ** (bits - 1)`, except as follows.

    With `levels` it is `levels[code]`, with zero points `code - zero point`, and with minimums the code itself.
    docs/kernels.md lists the codings that have a kernel.
    """

    bits: int
    block: int  # inputs that share a scale, and a minimum or a zero point
    scale_format: FloatFormat = "f16"  # of the minimums and zero points too
    offsets: Offsets = "none"
    group: int = 0  # inputs that share a multiplier; 0 if there are no multipliers
    levels: tuple[int, ...] = ()  # 16 signed bytes, for codes of 4 bits


@dataclass(frozen=True, slots=True)
class CodedMatrix:
    coding: Coding
    codes: NDArray[np.uint8]  # [outputs, inputs]
    scales: StoredArray  # [outputs, blocks]; the last block may be partial
    offsets: StoredArray | None = None  # likewise: the minimums or the zero points
    multipliers: NDArray[np.int8] | None = None  # [outputs, groups]; from 0 to 63 if there are minimums
    minimum_multipliers: NDArray[np.int8] | None = None
    order: Ints | None = None  # column j of the codes belongs to input order[j]; None if that is j

    @property
    def row_arrays(self) -> dict[str, StoredArray]:
        """The arrays that have a row for each output, by their names."""
        names = ("codes", "scales", "offsets", "multipliers", "minimum_multipliers")
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    def stacks_with(self, other: "CodedMatrix") -> bool:
        """Whether both matrices have the same coding and order of inputs, so that they can be stacked into one."""
        if self.order is None or other.order is None:
            return self.coding == other.coding and self.order is other.order
        return self.coding == other.coding and np.array_equal(self.order, other.order)

    def rows(self, rows: slice | Sequence[int] | Ints) -> "CodedMatrix":
        picked = {name: array[rows] for name, array in self.row_arrays.items()}
        return replace(self, **picked)  # type: ignore[arg-type]

    def permuted(self, columns: Sequence[int]) -> "CodedMatrix":
        """The matrix whose column i is columns[i] of this one. Only `order` changes, so codes keep their scales."""
        new_place = np.argsort(columns).astype(np.int32)
        return replace(self, order=new_place if self.order is None else new_place[self.order])

    def widen(self) -> Floats:
        """The weights in float32."""
        coding = self.coding
        levels = np.array(coding.levels, np.float32)[self.codes] if coding.levels else self.codes.astype(np.float32)
        if coding.offsets == "zero_points":
            levels -= self._for_each_input(self.offsets, None)
        elif coding.offsets == "none" and not coding.levels:
            levels -= 1 << (coding.bits - 1)
        levels *= self._for_each_input(self.scales, self.multipliers)
        if coding.offsets == "minimums":
            levels += self._for_each_input(self.offsets, self.minimum_multipliers)
        return levels if self.order is None else np.take(levels, np.argsort(self.order), axis=1)

    def _for_each_input(self, per_block: StoredArray | None, multipliers: NDArray[np.int8] | None) -> Floats:
        assert per_block is not None
        values = per_block.astype(np.float32)
        width = self.coding.block
        if multipliers is not None:
            values = values.repeat(width // self.coding.group, axis=1) * multipliers
            width = self.coding.group
        return values.repeat(width, axis=1)[:, : self.codes.shape[1]]
