"""The contract between recurrent layers and kernels. A backend that lacks it cannot run hybrid models.

Every token goes through the same float32 recurrence, one after another, whether it is in a prompt, a tree or a replayed
path. So on the `cpu` backend a row's result, and every stored state, is the same bits however the text was cut up.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

from tercel.backends.base import Backend, Batch, Floats, Tensor, TensorT
from tercel.core.errors import InvariantError

STATE_BYTES = 4  # states are kept as float32
NO_STATE = -1  # as a slot to start from: all zeros, the state before a text's first token


class StateStore:
    """The recurrent states of one cache group. A slot holds one state for each of the group's layers."""

    __slots__ = ()


class DeltaNet:
    """One gated delta-net layer, made from a `DeltaNetSpec`."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class StateSpec:
    """What one delta-net layer keeps for a request: a matrix for each value head, and its convolution's last inputs."""

    key_heads: int
    value_heads: int  # consecutive ones share a key head
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """The width of [q | k | v]."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.key_dim * self.value_dim + (self.taps - 1) * self.channels


@dataclass(frozen=True, slots=True)
class DeltaNetSpec:
    layer: int  # in the state store
    state: StateSpec
    convolution: Floats  # [channels, taps]; the last tap reads the row itself
    a_log: Floats  # [value_heads]
    dt_bias: Floats  # [value_heads]
    norm_weight: Floats  # [value_dim], of the RMS norm on each head's output
    norm_eps: float


class Save(NamedTuple):
    """A snapshot to take: after this many tokens of a run or a path (at least one), the state is copied to `slot`."""

    tokens: int
    slot: int


class StateWalk(NamedTuple):
    """What one span does in a recurrent layer. Its rows are the run, and then the tree's last `new_nodes` nodes."""

    source: int  # the slot that has the state before the run: `live`, a snapshot, or `NO_STATE`
    live: int  # gets the state after the run, even an empty one. Tree nodes never change it
    run: int
    saves: Sequence[Save] = ()  # in ascending order
    parents: Sequence[int] = ()  # as in `Span`
    new_nodes: int = 0  # the other nodes were given to earlier walks with this `live`, since its last run


class Replay(NamedTuple):
    """An accepted path to apply to the state in slot `live`, through the tree that earlier walks left there."""

    live: int
    path: Sequence[int]
    saves: Sequence[Save] = ()


StateStoreT = TypeVar("StateStoreT")
DeltaNetT = TypeVar("DeltaNetT")
WalksT = TypeVar("WalksT")


class RecurrentOperations(Protocol[TensorT, StateStoreT, DeltaNetT, WalksT]):
    """What a backend implements, over handle types of its own. Everyone else uses it as a `RecurrentBackend`."""

    def make_state_store(self, layers: int, spec: StateSpec, slots: int) -> StateStoreT:
        """Allocate a store. On a CPU, memory is touched only as slots are written."""

    def make_delta_net(self, spec: DeltaNetSpec) -> DeltaNetT: ...

    def prepare_walks(self, walks: Sequence[StateWalk], store: StateStoreT) -> WalksT:
        """Check and plan a step's walks once for all layers.

        Several walks may read one slot, but no walk may read or write a slot that another walk writes.
        """

    def delta_net(self, qkvz: TensorT, ba: TensorT, layer: DeltaNetT, batch: WalksT) -> TensorT:
        """Return each row's normed and gated output. A row of `qkvz` is [q | k | v | z], and one of `ba` is [b | a].

        [q | k | v] goes through the causal convolution and SiLU. Each head's q and k are divided by
        sqrt(their sum of squares + 1e-6), and q by sqrt(key_dim) too. Then, on each value head's state S, key by value:

            S = S * exp(-exp(a_log) * softplus(a + dt_bias))
            u = sigmoid(b) * (v - S^T k)
            S = S + k u^T
            output = rms_norm(S^T q) * silu(z)

        A tree node starts from its parent's state. The store keeps what `replay` needs of each node, but no state,
        until the tree's slot is next written by a run, a replay, a save or an import.
        """

    def replay(self, store: StateStoreT, replays: Sequence[Replay]) -> None:
        """Advance states in every layer along their paths, as runs of those tokens would, and forget their trees."""

    def export_state(self, store: StateStoreT, slot: int, out: Floats) -> None:
        """Fill the flat array `out` with a slot. Each layer has [head, key, value], and then [older tap, channel].

        This and `import_state` may run on another thread, beside a step that writes other slots.
        """

    def import_state(self, store: StateStoreT, slot: int, data: Floats) -> None: ...


@runtime_checkable
class RecurrentBackend(RecurrentOperations[Tensor, StateStore, DeltaNet, Batch], Protocol):
    """A backend with these operations, whose handle types are hidden."""


def with_states(operations: RecurrentOperations[TensorT, StateStoreT, DeltaNetT, WalksT]) -> None:
    """Do nothing. The call makes mypy check that a backend fits the protocol."""


def recurrent(backend: Backend) -> RecurrentBackend:
    """Return the same backend, for its recurrent operations."""
    if not isinstance(backend, RecurrentBackend):
        raise InvariantError("a model with recurrent layers was loaded on a backend that has no kernels for them")
    return backend
