"""A draft model's part of a round: a beam search before the target's pass, and draft-extend after it.

All of this is captured in the round's graph, so every pass has a fixed shape, and no value reaches the host.
"""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from tercel.backends import base
from tercel.backends.cuda import rowwise, sampling
from tercel.backends.cuda.attention import KVStore
from tercel.backends.cuda.backend import on_device
from tercel.backends.cuda.device import Gpu, upload_ints
from tercel.backends.cuda.layout import DeviceStep, Layout
from tercel.backends.cuda.trees import MOST_WIDTH, DraftBuffers, Path, Trees, grow, lay_out, select
from tercel.cache.store import CacheStore
from tercel.core.step import ROOT
from tercel.drafting.algorithms.base import SHARPNESS, Draft, Fuse, LoadedDraft
from tercel.drafting.base import Outcome
from tercel.drafting.buckets import TreeSize
from tercel.drafting.host_rows import HostRows
from tercel.drafting.shape import DraftShape, buffer_capacity, check_capacity
from tercel.models.base import Model, StepOutput
from tercel.models.executor import Executor


@runtime_checkable
class _Projecting(Protocol):
    def project(self, hidden: base.Tensor) -> base.Tensor:
        """The logits, left with the backend."""


class DeviceDrafter:
    """Runs a drafting algorithm on the device, and owns the static buffers for that."""

    def __init__(self, draft: LoadedDraft, executor: Executor[Model], shape: DraftShape, device: Gpu) -> None:
        assert isinstance(draft.model, _Projecting)
        self.draft = draft
        self.executor = executor
        self.model: _Projecting = draft.model
        token_ids = executor.model.token_ids
        self._token_ids = None if token_ids is None else upload_ints(device, token_ids)
        self._request_states = torch.zeros(shape.requests, draft.state_width or 0, device=device.place)
        entries = buffer_capacity(shape)
        candidates = (*entries, shape.width)
        self._buffers = DraftBuffers(
            expanded=torch.zeros(entries, dtype=torch.int32, device=device.place),
            parents=torch.zeros(entries, dtype=torch.int32, device=device.place),
            tokens=torch.zeros(candidates, dtype=torch.int32, device=device.place),
            scores=torch.zeros(candidates, dtype=torch.float32, device=device.place),
        )
        self._check_buffers(shape.requests, shape.passes * shape.width)  # the worst round, before any can happen

    def grow(self, trees: Trees, size: TreeSize) -> None:
        """Fill the trees. Each pass expands the best children from the pass before, and the best nodes are verified."""
        assert isinstance(self.draft, Draft)
        self._check_buffers(len(trees.starts), size.passes * size.width)
        level = _Level.of_roots(self.executor, trees, self._request_states)
        for depth in range(size.passes):
            logits = on_device(self.model.project(self.draft.expand(level)))
            children = self._rank(trees, logits, size.width, depth)
            tokens, parent_rows = grow(trees, self._buffers, children, self._token_ids, depth)
            nodes = range(depth * size.width, (depth + 1) * size.width)
            level = level.below(self._buffers.parents, nodes, tokens, parent_rows)
        select(trees, self._buffers, size.passes, size.width)

    def extend(self, trees: Trees, path: Path, features: base.Tensor | None) -> None:
        """Run draft-extend over the accepted paths."""
        states = self.draft.extend(_PathRows(self.executor, trees, path, features))
        if states is not None:
            rowwise.scatter(on_device(states), self._request_states, trees.request_slots, trees.faults)

    def read(self, outcomes: Sequence[Outcome], features: base.Tensor | None) -> None:
        """Run draft-extend over prompt chunks or backlogs, which the host lays out. This runs outside the graphs."""
        self.draft.extend(HostRows(self.executor, outcomes, features))

    def _rank(self, trees: Trees, scores: Tensor, k: int, depth: int, most: int = MOST_WIDTH.value) -> sampling.Ranking:
        """Return each row's best `k` tokens under the target's own noise, as `rank_children` does on the host."""
        noise = sampling.Noise(trees.inputs, trees.starts, distance=depth + 1)
        return sampling.best_columns(scores, k, most, SHARPNESS, noise, self._token_ids)

    def _check_buffers(self, requests: int, entries: int) -> None:
        for name, buffer in self._buffers._asdict().items():
            check_capacity(name, buffer.shape, requests, entries)


class _PathRows:
    """The `CommittedRows` of a round: each request's accepted path, padded to the longest possible path."""

    def __init__(self, executor: Executor[Model], trees: Trees, path: Path, features: base.Tensor | None) -> None:
        self._executor = executor
        self._trees = trees
        self._path = path
        self._features = features

    def forward(self, lookahead: int, fuse: Fuse | None = None) -> base.Tensor:
        path = self._path
        nodes = range(path.parents.shape[1])
        layouts = lay_out_groups(self._executor.store, self._trees, path.parents, nodes, chain=True)
        tokens = _readable(path.following if lookahead else path.tokens, self._executor.model)
        if fuse is None:
            step = DeviceStep(layouts, tokens, output_rows=path.last[:0])
        else:
            step = DeviceStep(layouts, tokens, output_rows=path.last, features=fuse(self._path_features()))
        return self._executor.forward(step).hidden

    def last_features(self) -> base.Tensor:
        return self._executor.model.backend.take(self._path_features(), self._path.last)

    def _path_features(self) -> base.Tensor:
        return self._executor.model.backend.take(on_device(self._features), self._path.rows)


class _Level:
    """A `Frontier` with the same number of nodes in every tree, all at one depth.

    `nodes` are columns of `parents`. A node's parent state is row `parent_rows` of `states_above`.
    """

    def __init__(
        self,
        executor: Executor[Model],
        trees: Trees,
        parents: Tensor,
        nodes: range,
        tokens: Tensor,
        states_above: base.Tensor | None,
        parent_rows: Tensor,
    ) -> None:
        self._executor = executor
        self._trees = trees
        self._parents = parents
        self._nodes = nodes
        self._tokens = tokens
        self._states_above = states_above
        self._parent_rows = parent_rows
        self._is_roots = parents is trees.parents  # the other levels are in the draft buffers
        self._states: base.Tensor | None = None

    @classmethod
    def of_roots(cls, executor: Executor[Model], trees: Trees, request_states: Tensor) -> "_Level":
        return cls(executor, trees, trees.parents, range(1), trees.tokens[:, 0], request_states, trees.request_slots)

    def below(self, parents: Tensor, nodes: range, tokens: Tensor, parent_rows: Tensor) -> "_Level":
        """The next level, whose `parent_rows` are rows of this one."""
        return _Level(self._executor, self._trees, parents, nodes, tokens, self._states, parent_rows)

    def forward(self, lookahead: int, states: base.Tensor | None = None) -> StepOutput:
        after_root = 0 if self._is_roots else 1
        return self._run(self._parents, states, chain=len(self._nodes) == 1, shift=after_root - lookahead)

    def forward_at_root(self, states: base.Tensor) -> StepOutput:
        return self._run(self._parents.clamp(max=ROOT), states, chain=False, shift=0)  # absent nodes stay absent

    def without_roots(self) -> "_Level | None":
        return None if self._is_roots else self

    def parent_states(self) -> base.Tensor:
        return self._executor.model.backend.take(on_device(self._states_above), self._parent_rows)

    def keep(self, states: base.Tensor) -> None:
        self._states = states

    def states(self) -> base.Tensor:
        if self._states is None:
            self._states = self.parent_states()
        return self._states

    def _run(self, parents: Tensor, states: base.Tensor | None, chain: bool, shift: int) -> StepOutput:
        layouts = lay_out_groups(self._executor.store, self._trees, parents, self._nodes, chain, shift)
        tokens = _readable(self._tokens, self._executor.model)
        return self._executor.forward(DeviceStep(layouts, tokens, features=states))


def lay_out_groups(
    store: CacheStore, trees: Trees, parents: Tensor, nodes: range, chain: bool, shift: int = 0
) -> dict[int, Layout]:
    """Call `lay_out` for each of the store's cache groups that keep KV."""
    layouts = {}
    for group, kv_store in store.kv_stores.items():
        assert isinstance(kv_store, KVStore)
        layouts[group] = lay_out(trees, parents, nodes, group, kv_store, chain, shift)
    return layouts


def _readable(tokens: Tensor, model: Model) -> Tensor:
    """Replace the tokens that the draft lacks with 0. The target's vocabulary may have more padding."""
    return tokens.masked_fill(tokens >= model.vocab_size, 0).contiguous()
