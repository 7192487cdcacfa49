"""The arrays that a backend owns, as everyone else sees them."""

from collections.abc import Hashable, Sequence
from typing import Protocol, Self, TypeAlias


class Tensor(Hashable, Protocol):
    """Float32 activations, [rows, width]. A NumPy array has no hash, so it does not pass for one."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class Indices(Protocol):
    """An int32 array that is wherever the backend's kernels read it: in NumPy, or on a GPU."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def ravel(self) -> Self: ...


IndexList: TypeAlias = Sequence[int] | Indices  # token ids or row numbers
