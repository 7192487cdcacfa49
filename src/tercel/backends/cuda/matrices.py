"""Weights on the GPU, stored as floats, as int8 with a scale for each output, or as a quantised file's codes."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tercel.backends import Unsupported
from tercel.backends.base import Floats, StoredArray
from tercel.backends.coded import CodedMatrix, Coding
from tercel.backends.cuda.device import Gpu

_OUTPUTS_QUANTISED_AT_ONCE = 8192
_STACKED = ("weight", "scales", "zero_points", "minimums", "order")


@dataclass(slots=True)
class Matrix:
    """A weight matrix on the device, or a group of them, whose tensors then have a first axis for the members.

    A gated matrix has the outputs of its two parts interleaved.

    With a `coding`, a weight is (level - zero point) * scale + minimum. Any multipliers are part of the scales.
    """

    weight: Tensor  # [outputs, inputs], or two codes in each byte, the earlier in the low half
    inputs: int
    gated: bool = False
    bias: Tensor | None = None
    scales: Tensor | None = None  # [outputs, blocks]; int8 weights have one block
    coding: Coding | None = None
    zero_points: Tensor | None = None  # as `scales`
    minimums: Tensor | None = None
    levels: Tensor | None = None  # of each code, if the coding has a table
    order: Tensor | None = None  # as in `CodedMatrix`

    @property
    def outputs(self) -> int:
        return self.weight.shape[-2]

    @property
    def form(self) -> Hashable:
        """A key that is equal for matrices that a kernel reads in the same way."""
        return self.weight.shape, self.weight.dtype, self.inputs, self.gated, self.coding, self.order is None

    def member(self, index: int) -> "Matrix":
        own = {name: tensor[index] for name in _STACKED if (tensor := getattr(self, name)) is not None}
        return replace(self, **own)


@dataclass(slots=True)
class Joined:
    """Matrices of different forms, or groups of them, whose outputs lie side by side."""

    parts: Sequence[Matrix]
    gated: bool


def is_packed(coding: Coding) -> bool:
    """Whether a byte holds two codes."""
    return coding.bits <= 4


def scale_block(coding: Coding) -> int:
    """The number of inputs that share a scale on the device."""
    return coding.group or coding.block


def fixed_zero(coding: Coding) -> int:
    """The constant to subtract from every code. It is 0 if the coding has a table of levels, or offsets."""
    return 0 if coding.levels or coding.offsets != "none" else 1 << (coding.bits - 1)


def coded_bytes(outputs: int, inputs: int, coding: Coding) -> int:
    numbers = -(-inputs // scale_block(coding)) * (1 if coding.offsets == "none" else 2)
    codes = -(-inputs // 2) if is_packed(coding) else inputs
    return outputs * (codes + numbers * (4 if coding.scale_format == "f32" else 2))


def from_floats(
    device: Gpu, parts: Sequence[StoredArray], dtype: torch.dtype, bias: Floats | None, gated: bool
) -> Matrix:
    weight = _join([device.copy_in(part) for part in parts], gated)
    matrix = Matrix(weight, weight.shape[1], gated, _bias(device, bias, gated))
    if dtype != torch.int8:
        return replace(matrix, weight=weight.to(dtype))
    scales = weight.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / 127
    blocks = zip(weight.split(_OUTPUTS_QUANTISED_AT_ONCE), scales.split(_OUTPUTS_QUANTISED_AT_ONCE), strict=True)
    levels = torch.cat([(block / scale).round().to(torch.int8) for block, scale in blocks])
    return replace(matrix, weight=levels, scales=scales)


def from_codes(device: Gpu, parts: Sequence[CodedMatrix], bias: Floats | None, gated: bool) -> Matrix:
    """Stack parts of one coding and one order."""
    coding = parts[0].coding
    order = parts[0].order

    def stacked(name: str) -> Tensor:
        return _join([device.copy_in(part.row_arrays[name]) for part in parts], gated)

    def for_each_block(numbers: str, multipliers: str) -> Tensor:
        values = stacked(numbers)
        if not coding.group:
            return values
        return values.repeat_interleave(coding.block // coding.group, 1) * stacked(multipliers)

    codes = stacked("codes")
    inputs = codes.shape[1]
    if is_packed(coding):
        codes = torch.nn.functional.pad(codes, (0, inputs % 2))
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    return Matrix(
        weight=codes,
        inputs=inputs,
        gated=gated,
        bias=_bias(device, bias, gated),
        scales=for_each_block("scales", "multipliers"),
        coding=coding,
        zero_points=stacked("offsets") if coding.offsets == "zero_points" else None,
        minimums=for_each_block("offsets", "minimum_multipliers") if coding.offsets == "minimums" else None,
        levels=device.copy_in(np.array(coding.levels, np.float32)) if coding.levels else None,
        order=None if order is None else device.copy_in(order).long(),
    )


def stack_members(members: Sequence[Matrix | Joined]) -> Matrix | Joined:
    """Copy the members into one tensor, or into one for each part of joined members."""
    parts = [member.parts if isinstance(member, Joined) else [member] for member in members]
    if len({tuple(part.form for part in own) for own in parts}) > 1:
        raise Unsupported("the experts of a layer must all have one format")
    if any(part.bias is not None for own in parts for part in own):
        raise Unsupported("its groups of matrices have no biases")
    groups = [_stack(alike) for alike in zip(*parts, strict=True)]
    return Joined(groups, members[0].gated) if isinstance(members[0], Joined) else groups[0]


def widen(matrix: Matrix, pick: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the weights of some outputs. `pick` gives those outputs' rows of a tensor, in float32."""
    values = pick(matrix.weight)
    coding = matrix.coding
    if matrix.scales is None:
        return values
    if coding is None:
        return values * pick(matrix.scales)

    def for_each_input(numbers: Tensor) -> Tensor:
        return pick(numbers).repeat_interleave(scale_block(coding), 1)[:, : matrix.inputs]

    if is_packed(coding):
        values = torch.stack([values % 16, values // 16], 2).flatten(1)[:, : matrix.inputs]
    values = values - fixed_zero(coding) if matrix.levels is None else matrix.levels[values.long()]
    if matrix.zero_points is not None:
        values = values - for_each_input(matrix.zero_points)
    values = values * for_each_input(matrix.scales)
    if matrix.minimums is not None:
        values = values + for_each_input(matrix.minimums)
    return values if matrix.order is None else torch.empty_like(values).index_copy_(1, matrix.order, values)


def _stack(matrices: Sequence[Matrix]) -> Matrix:
    names = [name for name in _STACKED if getattr(matrices[0], name) is not None]
    stacked = {name: torch.stack([getattr(matrix, name) for matrix in matrices]) for name in names}
    return replace(matrices[0], **stacked)  # type: ignore[arg-type]


def _join(tensors: Sequence[Tensor], gated: bool) -> Tensor:
    return torch.stack(list(tensors), 1).flatten(0, 1) if gated else torch.cat(list(tensors))


def _bias(device: Gpu, bias: Floats | None, gated: bool) -> Tensor | None:
    return None if bias is None else _join(device.copy_in(bias).float().chunk(2 if gated else 1), gated)
