"""What the engine and the drafters ask of a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tercel.backends.base import Backend, Batch, Floats, Ints, Tensor
from tercel.cache.groups import CacheLayout
from tercel.core.step import ModelInput


class StepOutput(NamedTuple):
    hidden: Tensor  # one row for each of `Step.output_rows`
    features: Tensor | None = None  # the tapped layers side by side, one row for each row of the step


class Model(Protocol):
    backend: Backend
    vocab_size: int  # of its input
    token_ids: Ints | None  # the token of each logit column, if the output vocabulary is reduced
    cache_layout: CacheLayout
    active_share: float  # the share of the weights that a single row reads; below 1 with experts

    def forward(self, step: ModelInput, batches: Sequence[Batch]) -> StepOutput:
        """Run the step, which writes the KV of every row. There is one batch for each cache group."""

    def logits(self, hidden: Tensor) -> Floats:
        """Compute the logits of some rows of `StepOutput.hidden`. The caller may change the result."""


class FeatureHead(Model, Protocol):
    """A draft head in EAGLE's manner. A row reads a token and the state before it, given as `Step.features`.

    Its `hidden` output is the next state: `logits` reads it, and a child row takes it as its features.
    """

    taps: tuple[int, ...]  # of the target

    def fuse(self, target_features: Tensor) -> Tensor:
        """Turn the target's tapped features into states."""


class FrozenHead(Model, Protocol):
    """A draft head with no KV. A row reads a token, the state before it, and the target's KV of its span's prefix.

    The first state is the target's at `taps`. The next one is the `features` output, for each of `Step.output_rows`.
    """

    taps: tuple[int, ...]  # of the target
