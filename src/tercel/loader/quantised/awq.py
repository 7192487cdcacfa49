"""AWQ in its `gemm` packing, as AutoAWQ writes it. The activation-aware scaling is already folded into the weights."""

from typing import Literal

import numpy as np
from msgspec import Struct

from tercel.backends.base import StoredArray
from tercel.core.errors import LoadError
from tercel.loader.quantised.integers import Codes, Integers, Layout, check_group_size
from tercel.loader.quantised.parts import FLOATS, GroupSize, pieces, put, take
from tercel.loader.tensor_names import owners
from tercel.models.tensors import StoredTensor, Tensors

_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # where each of a word's eight outputs is; the even ones are the low half


class Awq(Struct):
    bits: Literal[4] = 4
    group_size: GroupSize = 128
    version: str | None = None
    format: str | None = None  # the newer name of `version`
    backend: str | None = None
    rotation: str | None = None

    def __post_init__(self) -> None:
        check_group_size(self.group_size)
        for packing in (self.version, self.format):
            if packing and packing.lower() != "gemm":
                raise LoadError(f"AWQ in the version {packing!r} is not supported; use a copy in the version 'gemm'")
        if self.backend == "llm-awq":
            raise LoadError("AWQ with the backend 'llm-awq' is not supported; use a copy that AutoAWQ packed")
        if self.rotation:
            raise LoadError(f"AWQ with the rotation {self.rotation!r} is not supported; use a copy without one")

    def join(self, tensors: Tensors) -> None:
        for module in owners(tensors, ".qweight"):
            put(tensors, f"{module}.weight", self._matrix(tensors, module))

    def _matrix(self, tensors: Tensors, module: str) -> StoredTensor:
        codes = take(tensors, f"{module}.qweight", ["I32"])
        inputs, words = codes.sides(2)
        outputs = words * len(_SHIFTS)
        group_size = inputs if self.group_size == -1 else min(self.group_size, inputs)
        groups = pieces(inputs, group_size)
        scales = take(tensors, f"{module}.scales", FLOATS).shaped((groups, outputs))
        zero_points = take(tensors, f"{module}.qzeros", ["I32"]).shaped((groups, words))

        def read() -> Integers:
            return Integers(_unpack(codes.read()), scales.read_finite().T, _unpack(zero_points.read()))

        return Layout(outputs, inputs, self.bits, group_size, False, scales.tensor.dtype).tensor("AWQ", read)


def _unpack(packed: StoredArray) -> Codes:
    """From words of [inputs, outputs / 8] to codes of [outputs, inputs]."""
    words = np.ascontiguousarray(packed.T).view(np.uint32)  # words are fewer to transpose than codes
    codes = np.empty((len(words), len(_SHIFTS), words.shape[1]), np.uint8)
    for place, shift in enumerate(_SHIFTS):
        np.right_shift(words, shift, out=codes[:, place], casting="unsafe")
    codes &= 15
    return codes.reshape(-1, words.shape[1])
