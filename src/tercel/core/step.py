"""The one shape of a model pass. Prefill, decode, verify, draft and draft-extend are all a `Step`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tercel.core.errors import InvariantError
from tercel.core.tensor import IndexList, Tensor

MAX_TREE_NODES = 64  # a row's mask of ancestors is one 64-bit word
ROOT = -1  # as a parent: the last token before the tree


@dataclass(slots=True)
class StateSlots:
    """Where one request's states are in a recurrent cache group.

    `snapshots` maps a number of tokens to the slot for the state after them. A pass that starts at such a position
    reads that slot in place of `live`, and a run or an accepted path that reaches the position fills the slot.
    """

    live: int  # the slot of the state that the request's passes advance
    snapshots: dict[int, int] = field(default_factory=dict)


@dataclass(slots=True)
class Span:
    """One request's share of a step: a cached prefix, a causal run of new tokens, and a tree. Any may be empty.

    In each cache group, index i of the request lives in slot `table[i // page_size] * page_size + i % page_size`. The
    prefix has indices [0, start), the run follows it, and tree node j has index `start + run + j`. A prefix or run
    token's position is its index; a node's is `start + run + depth`, where a child of `ROOT` has depth 0. A node sees
    the prefix, the run, its ancestors and itself.

    `tokens` has one entry per row: the run, then the *last* nodes of the tree. An earlier pass wrote the other nodes.
    """

    page_tables: Sequence[Sequence[int]]  # one for each cache group of the engine; a recurrent group's is empty
    leased: int  # indices below this may be written
    start: int
    run: int
    tokens: Sequence[int]
    parents: Sequence[int] = ()  # of every visible node; a parent comes before its children
    states: Mapping[int, StateSlots] = field(default_factory=dict)  # by recurrent cache group

    def __post_init__(self) -> None:
        end = self.start + self.run + len(self.parents)
        if end > self.leased:
            raise InvariantError(f"the lease covers {self.leased} KV slots, but the step needs {end}")


@dataclass(slots=True)
class Step:
    """A ragged batch. Rows are numbered through the spans in order."""

    spans: Sequence[Span]
    output_rows: Sequence[int]  # the rows whose final hidden state is wanted
    taps: Sequence[int] = ()  # layers whose input is kept for every row; the layer count means the final, normed state
    features: Tensor | None = None  # a vector for each row, for models that read hidden states

    @property
    def rows(self) -> int:
        return sum(len(span.tokens) for span in self.spans)

    def token_ids(self) -> list[int]:
        return [token for span in self.spans for token in span.tokens]


class ModelInput(Protocol):
    """What a model reads of a step. A `Step` is one, and so is a step whose rows a GPU has laid out by itself."""

    @property
    def rows(self) -> int: ...

    @property
    def output_rows(self) -> IndexList | None:
        """As in `Step`. None stands for every row."""

    @property
    def taps(self) -> Sequence[int]: ...

    @property
    def features(self) -> Tensor | None: ...

    def token_ids(self) -> IndexList: ...
