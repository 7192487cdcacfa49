"""The hook through which tensor parallelism shards a layer's matrices."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from tercel.backends.base import Attention, Backend, Batch, Matrix, Norm, Tensor

Linear: TypeAlias = Callable[[Tensor, Matrix, Norm | None, Tensor | None], Tensor]  # as `Backend.linear`
Attend: TypeAlias = Callable[[Tensor, Attention, Batch], Tensor]  # as `Backend.attend`


class Sharding:
    """The default, which shards nothing. `TensorSharding` gives each rank a share of the heads and of each matrix.

    A layer asks for its operations once, when it is built, so an unsharded layer calls the backend directly.
    """

    ranks = 1

    def share(self, outputs: Mapping[str, int]) -> Mapping[str, int]:
        """The names and sizes of this rank's share of some projections, for `Weights.matrix`."""
        return outputs

    def linear(self, backend: Backend, width: int) -> Linear:
        """The operation that multiplies by a share of a matrix, and returns all `width` columns of the result."""
        return backend.linear

    def attend(self, backend: Backend, width: int) -> Attend:
        """The operation that attends with a share of the heads, and returns all `width` columns of the result."""
        return backend.attend


WHOLE = Sharding()
