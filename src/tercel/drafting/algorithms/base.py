"""What a drafting algorithm is, and what its callers give it.

An algorithm gives its model its inputs, as backend tensors, and keeps nothing between calls. Its callers lay out the
rows: the host's best-first search (`drafting/model_drafter.py`) and the GPU's round (`runner/graph/drafting.py`).

A *state* is a vector that a draft model reads beside a token. With a *lookahead* of n, the draft's KV slot i holds
token i + n.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol, TypeAlias

from tercel.backends.base import Tensor
from tercel.models.base import Model, StepOutput

# Scales a draft's scores. The target takes its best token, so a draft's favourite is right more often than it claims.
SHARPNESS = 1.5

Fuse: TypeAlias = Callable[[Tensor], Tensor]  # from the target's tapped features to states


class CommittedRows(Protocol):
    """Rows whose KV the target has committed. A *last row* is the final row of a request that may draft next."""

    def forward(self, lookahead: int, fuse: Fuse | None = None) -> Tensor:
        """Run the draft model over the rows, and commit its KV.

        With `fuse`, each row also reads the target's features, and the result has the output of each last row.
        """

    def last_features(self) -> Tensor:
        """The target's features at each last row."""


class Frontier(Protocol):
    """The tree nodes that one draft pass expands. Every tensor here has one row for each node."""

    def forward(self, lookahead: int, states: Tensor | None = None) -> StepOutput:
        """Run the draft model over the nodes. Each node sees the text and its own ancestors."""

    def forward_at_root(self, states: Tensor) -> StepOutput:
        """Run the draft model with every node at its root's position, where it sees only the committed text."""

    def without_roots(self) -> "Frontier | None":
        """The nodes below the roots, if there are any."""

    def parent_states(self) -> Tensor:
        """The state that was kept for each node's parent. A root has its request's state."""

    def keep(self, states: Tensor) -> None:
        """Keep a state for each node, until the round ends."""

    def states(self) -> Tensor:
        """The state that was kept for each node. A root without one has its request's state."""


class LoadedDraft(ABC):
    """A loaded draft model, and the algorithm that drafts with it: a `Draft`, or a `BlockDraft`."""

    def __init__(
        self, model: Model, weight_bytes: int, taps: tuple[int, ...] = (), state_width: int | None = None
    ) -> None:
        self.model = model
        self.weight_bytes = weight_bytes
        self.taps = taps  # the target's layers that `extend` needs, as in `Step.taps`
        self.state_width = state_width  # None if the model reads only tokens

    @abstractmethod
    def extend(self, rows: CommittedRows) -> Tensor | None:
        """Take in committed rows (draft-extend). A draft with states returns the request's state at each last row."""


class Draft(LoadedDraft):
    """A draft whose pass adds one level to a tree."""

    @abstractmethod
    def expand(self, frontier: Frontier) -> Tensor:
        """Return the hidden state from which `model.logits` predicts each node's children."""
