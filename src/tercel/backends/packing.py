"""What a backend with integer kernels adds to `Operations`."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from tercel.backends.base import Floats, Matrix, WeightFormat
from tercel.backends.coded import CodedMatrix, Coding

MatrixFormat: TypeAlias = WeightFormat | Coding


@runtime_checkable
class CodedBackend(Protocol):
    """A backend that runs quantised matrices as they are."""

    def matrix_from_codes(
        self, parts: Sequence[CodedMatrix], *, bias: Floats | None = None, gated: bool = False
    ) -> Matrix:
        """As `make_matrix`, for parts of one coding and one order. Their values do not change."""

    def join_matrices(self, parts: Sequence[Matrix], gated: bool) -> Matrix:
        """Stack matrices of any formats. The result serves `linear` and `make_group` only."""

    def matrix_bytes(self, outputs: int, inputs: int, fmt: MatrixFormat) -> int: ...


@runtime_checkable
class PackingBackend(CodedBackend, Protocol):
    """A `CodedBackend` that also has Tercel's own integer formats, and whose packed matrices can be saved."""

    packed_layout: str  # a version, which changes whenever the result of `packed_bytes` could

    def packed_bytes(self, matrix: Matrix) -> NDArray[np.uint8]:
        """Return the weights, without the bias."""

    def matrix_from_packed(
        self,
        buffer: NDArray[np.uint8],
        outputs: int,
        inputs: int,
        fmt: MatrixFormat,
        *,
        bias: Floats | None = None,
        gated: bool = False,
    ) -> Matrix:
        """Make a matrix from a copy of `buffer`, which `packed_bytes` gave. `outputs` counts all of its parts."""
