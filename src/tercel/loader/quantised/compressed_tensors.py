"""compressed-tensors, as LLM Compressor writes it: integers that are packed or take a byte each, and FP8.

A module's tensors tell which of the config's groups it belongs to, so `targets` and `ignore` are not needed.
"""

from typing import Any, Literal, get_args

import numpy as np
from msgspec import Struct

from tercel.core.errors import LoadError
from tercel.loader.quantised.fp8 import join_fp8
from tercel.loader.quantised.integers import Bits, Codes, Integers, Layout, middle, unpack, words
from tercel.loader.quantised.parts import (
    FLOATS,
    MOST_SCHEMES,
    WHOLE,
    Block,
    GroupSize,
    Part,
    Size,
    find_block,
    grid,
    put,
    scale_shapes,
    take,
    take_optional,
)
from tercel.loader.tensor_names import owners
from tercel.models.tensors import StoredTensor, Tensors

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense")
_INDICES = ("I32", "I64")


class Scheme(Struct, frozen=True):
    """How a group's weights are quantised."""

    num_bits: int = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block", "tensor_group"] | None = None
    group_size: GroupSize | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None
    dynamic: bool = False

    def __post_init__(self) -> None:
        if self.type == "float" and self.num_bits == 4:
            kind = "NVFP4" if self.strategy == "tensor_group" else "MXFP4"
            raise LoadError(f"compressed-tensors in {kind} is not supported; use a copy in W4A16, W8A8 or FP8")
        if self.num_bits not in (get_args(Bits) if self.type == "int" else (8,)):
            raise LoadError(f"weights of the type {self.type} with num_bits {self.num_bits} are not supported")
        if self.dynamic or self.strategy == "tensor_group":
            raise LoadError("weights that are dynamic, or have the strategy 'tensor_group', are not supported")
        if self.strategy == "group" and self.group_size in (None, 0, -1):
            raise LoadError("the strategy 'group' needs a positive group_size")
        if self.strategy == "block" and not self.block_structure:
            raise LoadError("the strategy 'block' needs a block_structure")

    @property
    def block(self) -> Block:
        if self.strategy == "block" and self.block_structure:
            return self.block_structure
        if self.strategy == "channel" or self.group_size == -1:
            return 1, WHOLE
        return (1, self.group_size) if self.group_size and self.strategy != "tensor" else (WHOLE, WHOLE)


class Group(Struct):
    weights: Scheme | None = None
    format: str | None = None


class Sparsity(Struct):
    format: str = "dense"


class CompressedTensors(Struct):
    config_groups: dict[str, Group] | None = None
    format: str | None = None
    sparsity_config: Sparsity | None = None
    moe_sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        formats = [self.format, *(group.format for group in (self.config_groups or {}).values())]
        if self.sparsity_config:
            formats.append(self.sparsity_config.format)
        if other := next((name for name in formats if name and name not in _FORMATS), None):
            raise LoadError(
                f"compressed-tensors in the format {other!r} is not supported; use a copy in W4A16, W8A8 or FP8"
            )
        if self.transform_config:
            raise LoadError("a transform_config (rotations) is not supported; use a copy without one")
        if self.moe_sparsity_config:
            raise LoadError("a moe_sparsity_config (pruned experts) is not supported; use a copy without one")
        if len(self._schemes()) > MOST_SCHEMES:
            raise LoadError(f"config_groups has more than {MOST_SCHEMES} different settings")

    def _schemes(self) -> set[Scheme]:
        return {group.weights for group in (self.config_groups or {}).values() if group.weights}

    def join(self, tensors: Tensors) -> None:
        schemes = self._schemes()
        if blocks := sorted({scheme.block for scheme in schemes if scheme.type == "float"}):
            join_fp8(tensors, blocks)
        if integers := [scheme for scheme in schemes if scheme.type == "int"]:
            for name in owners(tensors, "_packed"):
                put(tensors, name, _packed_matrix(tensors, name, integers))
            for name in owners(tensors, "_scale"):
                if name in tensors and tensors[name].dtype == "I8":
                    tensors[name] = _byte_matrix(tensors, name, integers)


def _packed_matrix(tensors: Tensors, name: str, schemes: list[Scheme]) -> StoredTensor:
    codes = take(tensors, f"{name}_packed", ["I32"])
    outputs, row_words = codes.sides(2)
    # The packed shape cannot tell 4 bits from 8 bits on half as many inputs, so the true shape is read while listing.
    shape = take(tensors, f"{name}_shape", _INDICES).shaped((2,))
    stated_outputs, inputs = shape.read().tolist()
    schemes = [scheme for scheme in schemes if words(inputs, scheme.num_bits) == row_words]
    if stated_outputs != outputs or len({scheme.num_bits for scheme in schemes}) != 1:
        raise shape.error(
            f"says {[stated_outputs, inputs]}, which does not fit {codes.name} {list(codes.shape)} and num_bits"
        )
    grouping = _Grouping(tensors, name, (outputs, inputs), schemes)
    bits = grouping.layout.bits
    return grouping.layout.tensor("compressed-tensors", lambda: grouping.read(unpack(codes.read(), bits, inputs)))


def _byte_matrix(tensors: Tensors, name: str, schemes: list[Scheme]) -> StoredTensor:
    codes = take(tensors, name, ["I8"])
    outputs, inputs = codes.sides(2)
    grouping = _Grouping(tensors, name, (outputs, inputs), schemes)
    bits = grouping.layout.bits
    return grouping.layout.tensor("compressed-tensors", lambda: grouping.read(_read_signed(codes, bits)))


class _Grouping:
    """The scales, zero points and groups of a matrix of integers."""

    def __init__(self, tensors: Tensors, name: str, shape: tuple[int, int], schemes: list[Scheme]) -> None:
        outputs, inputs = shape
        self._scales = take(tensors, f"{name}_scale", FLOATS)
        self._zero_points = take_optional(tensors, f"{name}_zero_point", ["I8", "I32"])
        self._groups_of_inputs = take_optional(tensors, f"{name}_g_idx", _INDICES)
        self._block = find_block(self._scales, shape, sorted(scheme.block for scheme in schemes))
        self._grid = down, across = grid(shape, self._block)
        schemes = [scheme for scheme in schemes if self._scales.shape in scale_shapes(shape, scheme.block)]
        bits = max(scheme.num_bits for scheme in schemes)  # unpacked bytes do not show their bits, so take the most
        if self._zero_points:
            packed = self._zero_points.tensor.dtype == "I32"
            self._zero_points.shaped((words(down, bits), across) if packed else self._scales.shape)
        elif not any(scheme.symmetric for scheme in schemes):
            raise LoadError(f"the tensor {name}_zero_point is missing, though the config is not symmetric")
        if self._groups_of_inputs:
            self._groups_of_inputs.shaped((inputs,))
        elif all(scheme.actorder in (True, "group", "dynamic") for scheme in schemes):
            raise LoadError(f"the tensor {name}_g_idx is missing, though the config has actorder")
        self.layout = Layout(outputs, inputs, bits, self._block[1], not self._zero_points, self._scales.tensor.dtype)

    def read(self, codes: Codes) -> Integers:
        block_of_row = np.arange(self.layout.outputs) // self._block[0]
        scales = self._scales.read_finite().reshape(self._grid)[block_of_row]
        zero_points = self._read_zero_points(self._zero_points)[block_of_row] if self._zero_points else None
        groups = self._groups_of_inputs
        is_unset = groups and (groups.read() == -1).all()
        return Integers(codes, scales, zero_points, None if is_unset else self.layout.order(groups))

    def _read_zero_points(self, zero_points: Part) -> Codes:
        if zero_points.tensor.dtype == "I8":
            return _read_signed(zero_points, self.layout.bits).reshape(self._grid)
        return unpack(zero_points.read().T, self.layout.bits, self._grid[0]).T  # packed down each column


def _read_signed(part: Part, bits: int) -> Codes:
    """Read signed bytes as unsigned codes, in which 0 stands for the lowest value."""
    codes: Codes = part.read().reshape(part.shape or 1).view(np.uint8) + np.uint8(middle(bits))
    if bits < 8 and codes.max() >> bits:
        raise part.error(f"has a value that does not fit the config's num_bits, {bits}")
    return codes
