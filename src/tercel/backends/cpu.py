"""The default backend: the native kernels of csrc/. Operations are inherited, so that a call runs no Python."""

import logging
import os
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tercel.backends import _native
from tercel.backends.base import Floats, Ints, StoredArray, WeightFormat
from tercel.backends.coded import CodedMatrix
from tercel.backends.packing import MatrixFormat
from tercel.backends.threads import thread_count
from tercel.backends.topology import allowed_cpus, place_threads, read_cores
from tercel.core.errors import InvariantError, LoadError
from tercel.core.numerics import NUMERICS_HASH

logger = logging.getLogger("tercel")

# These instruction sets' kernels have run only on software models of their instructions, or under an emulator. So each
# start checks them before it uses them.
_CHECKED_AT_START = {"amx_bf16", "amx", "avx_vnni", "neon_i8mm", "neon"}
SOURCE_FORMATS = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}


def instruction_sets() -> list[str]:
    """List the instruction sets whose kernels this CPU can run, best first."""
    return _native.instruction_sets()


def choose_instruction_set(requested: str | None) -> str:
    """Return the instruction set that `requested` or TERCEL_ISA names, or else the best one that passes its check."""
    available = instruction_sets()
    name = (requested or os.environ.get("TERCEL_ISA", "")).lower()
    if not name:
        return next(filter(_passes_check, available))
    source = "instruction set " if requested else "TERCEL_ISA="
    if name not in available:
        raise LoadError(f"{source}{name} is not one that this CPU runs: {', '.join(available)}")
    if not _passes_check(name):
        raise LoadError(f"{source}{name} gives wrong results on this CPU")
    return name


@cache
def _passes_check(name: str) -> bool:
    differences = _native.check_path(name) if name in _CHECKED_AT_START else []
    if differences:
        logger.warning("The %s kernels failed their check on this CPU, and are not used (%s)", name, differences[0])
    return not differences


class CpuBackend(_native.Backend):
    kernel_version = f"tercel {_native.SOURCE_HASH}"
    packed_layout = f"{_native.SOURCE_HASH} {NUMERICS_HASH}"  # the loader's Python code affects packed weights too

    def __init__(self, threads: int | None = None, instruction_set: str | None = None) -> None:
        self.instruction_set = choose_instruction_set(instruction_set)
        self.threads = thread_count(threads)
        super().__init__(self.instruction_set, place_threads(self.threads, read_cores(allowed_cpus())))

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

    def make_array(self, values: StoredArray) -> StoredArray:
        return values

    def arange(self, count: int) -> Ints:
        return np.arange(count, dtype=np.int32)

    def as_array(self, x: _native.Tensor) -> Floats:
        return self.to_numpy(x)

    def from_array(self, array: Floats) -> _native.Tensor:
        return self.from_numpy(array)


def _as_bytes(array: StoredArray) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).view(np.uint8)
