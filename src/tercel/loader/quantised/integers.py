"""Brings integer codes, with a scale and a zero point for each group of inputs, into the coded form."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tercel.backends.base import FloatFormat, Ints, StoredArray
from tercel.backends.coded import CodedMatrix, Coding
from tercel.core.errors import LoadError
from tercel.loader.quantised.parts import Part, pieces
from tercel.models.tensors import StoredTensor

Bits: TypeAlias = Literal[2, 3, 4, 8]
Codes: TypeAlias = NDArray[np.uint8]

_SCALE_FORMATS: dict[str, FloatFormat] = {"F16": "f16", "BF16": "bf16", "F32": "f32"}
_KERNEL_BLOCKS = (64, 32)
_FEWEST_KERNEL_BITS = 4


@dataclass(frozen=True, slots=True)
class Integers:
    """A weight is `scale * (code - zero point)`. In a symmetric matrix the zero point is `2 ** (bits - 1)`."""

    codes: Codes  # [outputs, inputs]
    scales: StoredArray  # [outputs, groups]
    zero_points: Codes | None  # likewise; None in a symmetric matrix
    order: Ints | None = None  # the inputs, sorted by their groups


@dataclass(frozen=True, slots=True)
class Layout:
    """What the config and the headers say of a matrix."""

    outputs: int
    inputs: int
    bits: int
    group_size: int  # at most `inputs`; the last group may be partial
    symmetric: bool
    scale_dtype: str

    def tensor(self, method: str, read: Callable[[], Integers]) -> StoredTensor:
        """Describe the matrix as a `StoredTensor`. It keeps its codes if a kernel's block size divides its groups."""
        shape = self.outputs, self.inputs
        one_group = self.group_size == self.inputs
        # The packed cache's key includes this name, so that a changed config does not get a stale matrix.
        dtype = f"{method} int{self.bits}" + ("" if one_group else f" (groups of {self.group_size})")
        block = next((block for block in _KERNEL_BLOCKS if one_group or self.group_size % block == 0), None)
        coding = Coding(
            bits=max(self.bits, _FEWEST_KERNEL_BITS),
            block=block or self.group_size,
            scale_format=_SCALE_FORMATS[self.scale_dtype],
            offsets="none" if self.symmetric else "zero_points",
        )
        if block is None:
            return StoredTensor(shape, dtype, lambda: self._coded(read(), coding).widen(), quantised=True)
        return StoredTensor.coded(shape, dtype, coding, lambda: self._coded(read(), coding))

    def order(self, groups_of_inputs: Part | None) -> Ints | None:
        """Read each input's group (act-order), and sort the inputs by it. None if they are in order already."""
        if groups_of_inputs is None:
            return None
        groups = groups_of_inputs.read()
        in_order = np.arange(self.inputs) // self.group_size
        if np.array_equal(groups, in_order):
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], in_order):
            raise groups_of_inputs.error(f"must put {self.group_size} inputs in each group from 0 to {in_order[-1]}")
        return order

    def _coded(self, stored: Integers, coding: Coding) -> CodedMatrix:
        codes = stored.codes if stored.order is None else stored.codes.take(stored.order, axis=1)
        if self.symmetric and coding.bits > self.bits:
            codes = codes + np.uint8(middle(coding.bits) - middle(self.bits))
        group_of_block = np.arange(0, self.inputs, coding.block) // self.group_size
        scales = stored.scales.take(group_of_block, axis=1)
        offsets = None
        if stored.zero_points is not None:  # even bfloat16 holds every integer below 256
            offsets = stored.zero_points.take(group_of_block, axis=1).astype(scales.dtype)
        return CodedMatrix(coding, np.ascontiguousarray(codes), scales, offsets, order=stored.order)


def check_group_size(group_size: int | None) -> None:
    if group_size == 0:
        raise LoadError("group_size must be positive, or -1 for a whole row")


def middle(bits: int) -> int:
    """The code of 0 in a symmetric matrix."""
    return 1 << (bits - 1)


def words(count: int, bits: int) -> int:
    """The 32-bit words that hold so many codes."""
    return pieces(count * bits, 32)


def unpack(packed: StoredArray, bits: int, count: int) -> Codes:
    """The first `count` codes of each row. A row is a stream of bits, lowest first, so a code may span two bytes."""
    stream = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        return stream[:, :count]
    period = math.lcm(bits, 8)  # the bits after which a code starts a byte again
    if spare := -stream.shape[1] % (period // 8):
        stream = np.pad(stream, ((0, 0), (0, spare)))
    runs = stream.reshape(len(stream), -1, period // 8)
    codes = np.empty((*runs.shape[:2], period // bits), np.uint8)
    for place in range(period // bits):
        byte, shift = divmod(place * bits, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << (8 - shift)
        np.bitwise_and(code, (1 << bits) - 1, out=codes[..., place])
    return codes.reshape(len(stream), -1)[:, :count]
