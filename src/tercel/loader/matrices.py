"""Turns a checkpoint's tensors into a backend's matrices, through the packed cache."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import xxhash

from tercel.backends.base import Backend, Floats, Ints, Matrix, StoredArray
from tercel.backends.coded import CodedMatrix, Coding
from tercel.backends.packing import CodedBackend, MatrixFormat, PackingBackend
from tercel.core.errors import LoadError
from tercel.loader.bit_budget import NARROW_FORMATS
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.input_sizes import InputSizes
from tercel.loader.matrix_formats import MatrixFormats
from tercel.loader.packed_cache import PackedCache, PackedMatrix
from tercel.loader.quantization import FLOAT_FORMATS, input_gains

_WORTH_CACHING = 1 << 18  # elements; a smaller matrix is quantised as quickly as it is read


class Projection(NamedTuple):
    tensor: str
    bias: Floats | None


@dataclass(frozen=True, slots=True)
class Stack:
    """Projections of the same inputs, which become one matrix. The other fields are those of `Weights.matrix`."""

    projections: Sequence[Projection]
    gated: bool
    rows: Ints | None
    after_norm: str | None

    @property
    def tensors(self) -> list[str]:
        return [projection.tensor for projection in self.projections]

    @property
    def bias(self) -> Floats | None:
        biases = [projection.bias for projection in self.projections if projection.bias is not None]
        return np.concatenate(biases) if biases else None


class MadeMatrix(NamedTuple):
    matrix: Matrix
    digest: bytes  # of its tensors, and of all else that decided its values


class _OrdersDiffer(Exception):
    """The projections have one coding, but each has its own order of columns."""


class MatrixMaker:
    """Packs matrices, or restores them from the packed cache.

    `before_quantising` is called before each large matrix that has to be quantised, which is the slow case.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        formats: MatrixFormats,
        use_cache: bool,
        before_quantising: Callable[[], None] = lambda: None,
    ) -> None:
        self.formats = formats
        self._before_quantising = before_quantising
        self.widened: dict[str, str] = {}  # the types of the quantised tensors that were read as floats, by name
        self._checkpoint = checkpoint
        self._backend = backend
        self._coded = backend if isinstance(backend, CodedBackend) else None
        self._packing = backend if isinstance(backend, PackingBackend) else None
        self._input_sizes = InputSizes(checkpoint.whole)
        self._cache = None
        # Dummy weights have no files, and would only overwrite what is cached of the real ones.
        if use_cache and checkpoint.files and self._packing:
            quantizer = f"{self._packing.packed_layout} {backend.instruction_set}"
            self._cache = PackedCache(checkpoint, formats.model_format, quantizer)

    def make(self, stack: Stack) -> MadeMatrix:
        runs = [list(run) for _, run in groupby(stack.projections, lambda one: self.formats.of(one.tensor))]
        if len(runs) > 1 and self._coded:
            parts = [part for run in runs for part in self._make_run(replace(stack, projections=run, gated=False))]
        else:
            parts = self._make_run(stack)
        if len(parts) == 1:
            return parts[0]
        assert self._coded
        matrix = self._coded.join_matrices([part.matrix for part in parts], stack.gated)
        return MadeMatrix(matrix, b"".join(part.digest for part in parts))

    def read_floats(self, name: str) -> StoredArray:
        tensor = self._checkpoint.tensors[name]
        self._note_widening(name)
        if not tensor.quantised and tensor.dtype not in FLOAT_FORMATS:
            raise LoadError(f"the tensor {name} is {tensor.dtype}; weights must be bf16, fp16, fp32 or quantised")
        return tensor.read()

    def _note_widening(self, name: str) -> None:
        tensor = self._checkpoint.tensors[name]
        if tensor.quantised:
            self.widened[name] = tensor.dtype

    def _make_run(self, stack: Stack) -> list[MadeMatrix]:
        """Projections of one format become one matrix, or one each if their columns are in different orders."""
        fmt = self.formats.of(stack.tensors[0])
        try:
            return [self._make_in(fmt, stack)]
        except _OrdersDiffer:
            return [self._make_in(fmt, replace(stack, projections=[one], gated=False)) for one in stack.projections]

    def _make_in(self, fmt: MatrixFormat, stack: Stack) -> MadeMatrix:
        inputs = self._checkpoint.tensors[stack.tensors[0]].shape[1]
        if not isinstance(fmt, Coding):
            for name in stack.tensors:  # noted here, since a cache hit never calls `read_floats`
                self._note_widening(name)
        gains = None
        if stack.after_norm and fmt == "int8":
            gains = input_gains(stack.after_norm, self._checkpoint, inputs)
        matrix, digest = self._pack_or_restore(fmt, stack, gains)
        # The gains enter the digest, because the last bits of NumPy's powers depend on the CPU.
        return MadeMatrix(matrix, digest + repr(fmt).encode() + _digest([gains]))

    def _pack_or_restore(self, fmt: MatrixFormat, stack: Stack, gains: Floats | None) -> MadeMatrix:
        shapes = {name: self._checkpoint.tensors[name].shape for name in stack.tensors}
        outputs = sum(shape[0] if stack.rows is None else len(stack.rows) for shape in shapes.values())
        inputs = shapes[stack.tensors[0]][1]
        if fmt in FLOAT_FORMATS.values() or outputs * inputs < _WORTH_CACHING:
            return self._pack(fmt, stack, gains)
        if self._cache is None:
            self._before_quantising()
            return self._pack(fmt, stack, gains)
        assert self._packing
        dtypes = [self._checkpoint.tensors[name].dtype for name in shapes]  # in the key, as a config can change them
        key = repr((shapes, dtypes, fmt, stack.gated, None if stack.rows is None else stack.rows.tolist())).encode()
        if found := self._cache.read(key, gains):
            restore = self._packing.matrix_from_packed
            matrix = restore(found.packed, outputs, inputs, fmt, bias=stack.bias, gated=stack.gated)
            return MadeMatrix(matrix, found.digest)
        self._before_quantising()
        made = self._pack(fmt, stack, gains)
        self._cache.write(key, gains, PackedMatrix(self._packing.packed_bytes(made.matrix), made.digest))
        return made

    def _pack(self, fmt: MatrixFormat, stack: Stack, gains: Floats | None) -> MadeMatrix:
        if isinstance(fmt, Coding):
            return self._pack_codes(stack)
        parts = [self.read_floats(name) for name in stack.tensors]
        if fmt in NARROW_FORMATS:  # these gains take long, so they are worked out only when the cache misses
            gains = self._input_sizes.of(self._checkpoint.whole_name(stack.tensors[0]), stack.after_norm)
        picked = [part if stack.rows is None else part[stack.rows] for part in parts]
        matrix = self._backend.make_matrix(picked, fmt, bias=stack.bias, gated=stack.gated, gains=gains)
        return MadeMatrix(matrix, _digest([*parts, gains]))

    def _pack_codes(self, stack: Stack) -> MadeMatrix:
        assert self._coded
        parts = [self._read_codes(name) for name in stack.tensors]
        if not all(part.stacks_with(parts[0]) for part in parts):
            raise _OrdersDiffer
        picked = [part if stack.rows is None else part.rows(stack.rows) for part in parts]
        matrix = self._coded.matrix_from_codes(picked, bias=stack.bias, gated=stack.gated)
        return MadeMatrix(matrix, _digest(array for part in parts for array in (*part.row_arrays.values(), part.order)))

    def _read_codes(self, name: str) -> CodedMatrix:
        codes = self._checkpoint.tensors[name].codes
        assert codes
        return codes.read()


def _digest(arrays: Iterable[StoredArray | None]) -> bytes:
    digest = xxhash.xxh3_128()
    for array in arrays:
        if array is not None:
            digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.digest()
