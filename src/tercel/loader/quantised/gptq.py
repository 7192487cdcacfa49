"""GPTQ, as AutoGPTQ and GPTQModel write it."""

from typing import Literal

import numpy as np
from msgspec import Struct

from tercel.core.errors import LoadError
from tercel.loader.quantised.integers import Bits, Codes, Integers, Layout, check_group_size, middle, unpack, words
from tercel.loader.quantised.parts import (
    FLOATS,
    MOST_SCHEMES,
    GroupSize,
    Part,
    pieces,
    put,
    take,
    take_optional,
)
from tercel.loader.tensor_names import owners
from tercel.models.tensors import StoredTensor, Tensors

_V1 = "gptq"  # stores each zero point less one
_V2 = "gptq_v2"


class Override(Struct):
    """An entry of `dynamic`: the settings in which some modules differ."""

    bits: Bits | None = None
    group_size: GroupSize | None = None
    sym: bool | None = None
    desc_act: bool | None = None

    def __post_init__(self) -> None:
        check_group_size(self.group_size)


class _Scheme(Struct, frozen=True):
    bits: int
    group_size: int
    sym: bool
    desc_act: bool


class Gptq(Struct):
    bits: Bits
    group_size: GroupSize = -1
    sym: bool = False  # the zero points are then read, which is right for either kind
    desc_act: bool = False
    dynamic: dict[str, Override | bool] | None = None
    checkpoint_format: str | None = None
    format: str | None = None  # the newer name of `checkpoint_format`
    is_marlin_format: bool = False
    pack_dtype: Literal["int32"] = "int32"
    rotation: str | None = None

    def __post_init__(self) -> None:
        check_group_size(self.group_size)
        formats = {name.lower() for name in (self.checkpoint_format, self.format) if name}
        if others := (formats | {"marlin"} if self.is_marlin_format else formats) - {_V1, _V2}:
            raise LoadError(f"GPTQ in the format {min(others)!r} is not supported; use a copy in {_V1!r} or {_V2!r}")
        if len(formats) > 1:
            raise LoadError("checkpoint_format and format disagree")
        if self.rotation:
            raise LoadError(f"GPTQ with the rotation {self.rotation!r} is not supported; use a copy without one")
        if len(self._schemes()) > MOST_SCHEMES:
            raise LoadError(f"dynamic has more than {MOST_SCHEMES} different settings")
        self.format = formats.pop() if formats else _V1

    def join(self, tensors: Tensors) -> None:
        schemes = self._schemes()
        for module in owners(tensors, ".qweight"):
            put(tensors, f"{module}.weight", self._matrix(tensors, module, schemes))

    def _schemes(self) -> set[_Scheme]:
        """Every way in which a module may be quantised. Its shapes tell which, so `dynamic`'s patterns are not used."""
        overrides = [entry for entry in (self.dynamic or {}).values() if isinstance(entry, Override)]
        return {
            _Scheme(
                entry.bits or self.bits,
                entry.group_size or self.group_size,
                self.sym if entry.sym is None else entry.sym,
                self.desc_act if entry.desc_act is None else entry.desc_act,
            )
            for entry in (Override(), *overrides)
        }

    def _matrix(self, tensors: Tensors, module: str, schemes: set[_Scheme]) -> StoredTensor:
        codes = take(tensors, f"{module}.qweight", ["I32"])
        scales = take(tensors, f"{module}.scales", FLOATS)
        zeros = take(tensors, f"{module}.qzeros", ["I32"])
        groups_of_inputs = take_optional(tensors, f"{module}.g_idx", ["I32", "I64"])
        layout = _find_layout(codes, scales, zeros, groups_of_inputs, schemes)

        def read() -> Integers:
            zero_points = self._read_zero_points(zeros, layout)
            if layout.symmetric and (zero_points != middle(layout.bits)).any():
                raise zeros.error(f"is not symmetric in the format {self.format!r}: check sym and checkpoint_format")
            return Integers(
                unpack(codes.read().T, layout.bits, layout.inputs),
                scales.read_finite().T,
                None if layout.symmetric else zero_points,
                layout.order(groups_of_inputs),
            )

        return layout.tensor("GPTQ v2" if self.format == _V2 else "GPTQ", read)

    def _read_zero_points(self, zeros: Part, layout: Layout) -> Codes:
        packed = zeros.read()
        bits = layout.bits
        largest = (1 << bits) - 1
        if self.format == _V2:
            return unpack(packed, bits, layout.outputs).T
        if bits == 3:
            return (unpack(packed, bits, layout.outputs).T + np.uint8(1)) & np.uint8(largest)
        # GPTQModel subtracts the ones from whole packed words, with borrows, so they are added back in the same way.
        ones = np.uint32(0xFFFFFFFF // largest)
        return unpack(packed.view(np.uint32) + ones, bits, layout.outputs).T


def _find_layout(
    codes: Part, scales: Part, zeros: Part, groups_of_inputs: Part | None, schemes: set[_Scheme]
) -> Layout:
    rows, outputs = codes.sides(2)
    groups, _ = scales.sides(2)
    scales.shaped((groups, outputs))
    zeros.shaped(*sorted((groups, words(outputs, scheme.bits)) for scheme in schemes))
    fitting: dict[tuple[int, int, int], list[_Scheme]] = {}
    for scheme in schemes:
        (inputs,) = groups_of_inputs.sides(1) if groups_of_inputs else (rows * 32 // scheme.bits,)
        packed_alike = rows == words(inputs, scheme.bits) and zeros.shape[1] == words(outputs, scheme.bits)
        group_size = inputs if scheme.group_size == -1 else min(scheme.group_size, inputs)
        if packed_alike and groups == pieces(inputs, group_size):
            fitting.setdefault((inputs, scheme.bits, group_size), []).append(scheme)
    if len(fitting) != 1:
        shapes = ", ".join(f"{part.name} {list(part.shape)}" for part in (scales, groups_of_inputs) if part)
        count = "several" if fitting else "none"
        raise codes.error(f"{list(codes.shape)}, with {shapes}, fits {count} of the config's bits and group_size")
    (inputs, bits, group_size), candidates = fitting.popitem()
    if not groups_of_inputs and groups > 1 and any(scheme.desc_act for scheme in candidates):
        raise codes.error("has no g_idx beside it, though the config has desc_act")
    return Layout(outputs, inputs, bits, group_size, all(scheme.sym for scheme in candidates), scales.tensor.dtype)
