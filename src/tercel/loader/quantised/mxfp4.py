"""The experts of gpt-oss: stacks of 4-bit floats, in blocks of 32 that share a power of two."""

from functools import partial

import ml_dtypes
import numpy as np
from msgspec import Struct

from tercel.backends.coded import CodedMatrix, Coding
from tercel.loader.quantised.integers import unpack
from tercel.loader.quantised.parts import Part, put, take
from tercel.loader.tensor_names import owners
from tercel.models.tensors import StoredTensor, Tensors

# The levels are twice the 4-bit floats, which makes them integers. So each scale is half its power of two.
_MAGNITUDES = (0, 1, 2, 3, 4, 6, 8, 12)
_CODING = Coding(bits=4, block=32, scale_format="bf16", levels=(*_MAGNITUDES, *(-level for level in _MAGNITUDES)))
_NOT_A_NUMBER = 255
_SCALES = np.ldexp(0.5, np.arange(_NOT_A_NUMBER) - 127).astype(ml_dtypes.bfloat16)


class Mxfp4(Struct):
    def join(self, tensors: Tensors) -> None:
        """Cut each stack `<experts>.<projection>_blocks` into the matrices `<experts>.<i>.<projection>.weight`."""
        for stack in owners(tensors, "_blocks"):
            codes = take(tensors, f"{stack}_blocks", ["U8"])
            experts, outputs, blocks, _ = codes.sides(4)
            codes.shaped((experts, outputs, blocks, _CODING.block // 2))
            exponents = take(tensors, f"{stack}_scales", ["U8"]).shaped((experts, outputs, blocks))
            owner, _, projection = stack.rpartition(".")
            shape = outputs, blocks * _CODING.block
            for index in range(experts):
                matrix = StoredTensor.coded(shape, "MXFP4", _CODING, partial(_read_expert, codes, exponents, index))
                put(tensors, f"{owner}.{index}.{projection}.weight", matrix)


def _read_expert(codes: Part, exponents: Part, index: int) -> CodedMatrix:
    powers = exponents.read_rows(index)
    if (powers == _NOT_A_NUMBER).any():
        raise exponents.error("is damaged: it has a value that is not finite")
    outputs, blocks = powers.shape
    packed = codes.read_rows(index).reshape(outputs, -1)
    return CodedMatrix(_CODING, unpack(packed, _CODING.bits, blocks * _CODING.block), _SCALES[powers.view(np.uint8)])
