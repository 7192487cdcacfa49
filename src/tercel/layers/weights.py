"""Where a layer gets its parameters. Layers name what they need; a source reads, checks and packs it."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from tercel.backends.base import Backend, Ints, Matrix, Norm, StoredArray, WeightFormat
from tercel.layers.dispatch import Dispatcher
from tercel.layers.sharding import Sharding


class ExpertMatrices(NamedTuple):
    gate_up: Matrix
    down: Matrix


class Weights(Protocol):
    """A source of parameters. The name of a matrix or a norm leaves out the final `.weight` or `.bias`."""

    backend: Backend
    format: WeightFormat
    dispatcher: Dispatcher
    sharding: Sharding
    origin: str  # where the parameters come from, for error messages

    def matrix(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        rows: Ints | None = None,
        after_norm: str | None = None,
    ) -> Matrix:
        """Stack the named projections, each with its number of outputs. `rows` picks outputs, in its order.

        `after_norm` names the norm that the inputs come from. Its weights tell a quantiser which inputs are large.
        """

    def norm(self, name: str, size: int, eps: float) -> Norm: ...

    def router(self, mlp: str, experts: int, hidden: int, fmt: WeightFormat | None = None) -> Matrix:
        """The matrix that scores the experts of the MLP of this name."""

    def experts(self, mlp: str, total: int, hidden: int, size: int, gated: bool) -> list[ExpertMatrices]:
        """The matrices of each expert that the dispatcher owns."""

    def floats(self, name: str, shape: tuple[int, ...]) -> StoredArray:
        """A tensor of parameters, by its whole name."""

    def array(self, name: str, shape: tuple[int, ...]) -> StoredArray:
        """A tensor of any type, such as a table of token ids, by its whole name."""

    def skip(self, *prefixes: str) -> None:
        """Allow tensors with these prefixes to go unused."""
