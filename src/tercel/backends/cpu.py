"""The default backend: the native kernels of csrc/. Operations are inherited, so that a call runs no Python."""

import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tercel.backends import _native
from tercel.backends.base import Floats, StoredArray, WeightFormat
from tercel.backends.coded import CodedMatrix
from tercel.backends.packing import MatrixFormat
from tercel.backends.threads import thread_count
from tercel.core.errors import InvariantError, LoadError
from tercel.core.numerics import NUMERICS_HASH

SOURCE_FORMATS = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}


def instruction_sets() -> list[str]:
    """List the paths that this CPU can run, best first."""
    return _native.instruction_sets()


class CpuBackend(_native.Backend):
    kernel_version = f"tercel {_native.SOURCE_HASH}"
    packed_layout = f"{_native.SOURCE_HASH} {NUMERICS_HASH}"  # the loader's Python guides the quantiser

    def __init__(self, threads: int | None = None, instruction_set: str | None = None) -> None:
        available = instruction_sets()
        self.instruction_set = (instruction_set or os.environ.get("TERCEL_ISA") or available[0]).lower()
        if self.instruction_set not in available:
            source = "instruction set " if instruction_set else "TERCEL_ISA="
            raise LoadError(f"{source}{self.instruction_set} is not one that this CPU runs: {', '.join(available)}")
        self.threads = thread_count(threads)
        super().__init__(self.threads, self.instruction_set)

    def make_matrix(
        self,
        parts: Sequence[StoredArray],
        fmt: WeightFormat,
        *,
        bias: Floats | None = None,
        gated: bool = False,
        gains: Floats | None = None,
    ) -> _native.Matrix:
        for part in parts:
            if part.ndim != 2 or part.dtype.name not in SOURCE_FORMATS:
                raise InvariantError(f"weights must be matrices of bf16, f16 or f32, not {part.dtype} {part.shape}")
        sources = [(_as_bytes(part), SOURCE_FORMATS[part.dtype.name]) for part in parts]
        return self._pack(sources, fmt, bias, gated, gains)

    def matrix_from_codes(
        self, parts: Sequence[CodedMatrix], *, bias: Floats | None = None, gated: bool = False
    ) -> _native.Matrix:
        first = parts[0]
        for part in parts:
            if not part.stacks_with(first):
                raise InvariantError("the parts of a matrix must have one coding and one order")
            for numbers in (part.scales, part.offsets):
                if numbers is not None and SOURCE_FORMATS.get(numbers.dtype.name) != first.coding.scale_format:
                    raise InvariantError(f"scales and offsets must be {first.coding.scale_format}, not {numbers.dtype}")
        arrays = [{name: _as_bytes(array) for name, array in part.row_arrays.items()} for part in parts]
        return self._pack_codes(arrays, first.coding, first.order, bias, gated)

    def matrix_from_packed(
        self,
        buffer: bytes | memoryview | NDArray[np.uint8],
        outputs: int,
        inputs: int,
        fmt: MatrixFormat,
        *,
        bias: Floats | None = None,
        gated: bool = False,
    ) -> _native.Matrix:
        return self._from_packed(np.frombuffer(buffer, np.uint8), outputs, inputs, fmt, bias, gated)


def _as_bytes(array: StoredArray) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).view(np.uint8)
