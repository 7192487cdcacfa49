"""Where a layer gets its parameters. Layers name what they need; a source reads, checks and packs it."""

from collections.abc import Mapping
from typing import Any, Protocol

from numpy.typing import NDArray

from tercel.backends.base import Backend, Ints, Matrix, Norm, WeightFormat
from tercel.layers.dispatch import Dispatcher


class Weights(Protocol):
    """Names leave out the final `.weight` or `.bias`."""

    backend: Backend
    format: WeightFormat
    dispatcher: Dispatcher
    origin: str  # for error messages

    def matrix(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        rows: Ints | None = None,
    ) -> Matrix:
        """Stack the named projections, each with its number of outputs. `rows` picks outputs, in its order."""

    def norm(self, name: str, size: int, eps: float) -> Norm: ...

    def router(self, layer: str, experts: int, hidden: int, fmt: WeightFormat | None = None) -> Matrix: ...

    def experts(
        self, layer: str, total: int, hidden: int, size: int, gated: bool = True
    ) -> list[tuple[Matrix, Matrix]]:
        """The first matrix and the down matrix of each expert that the dispatcher owns."""

    def floats(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]: ...

    def skip(self, *prefixes: str) -> None: ...
