"""A decoding step as the device runs it: draft, verify, sample, accept, commit and draft-extend.

`Round.run` is what a graph captures. It reads the inbox and writes the outbox, and never waits for a value.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from tercel.backends.cuda import attention, rowwise, sampling, trees
from tercel.backends.cuda.backend import CudaBackend, on_device
from tercel.backends.cuda.device import upload_ints
from tercel.backends.cuda.inbox import RECORD
from tercel.backends.cuda.layout import DeviceStep, Layout
from tercel.cache.keys import BIGRAM, UNIGRAM
from tercel.core.step import MAX_TREE_NODES
from tercel.drafting.base import DraftNeeds
from tercel.drafting.buckets import Bucket, TreeSize
from tercel.drafting.shape import DraftShape, buffer_capacity, check_capacity
from tercel.models.base import Model
from tercel.models.causal_lm import CausalLM
from tercel.models.eagle import Head
from tercel.models.executor import Executor
from tercel.runner.loading import Executors, Models

_SHARPNESS = 1.5  # the target takes its best token, so a draft's favourite is right more often than it says


class Round:
    """Owns the static buffers. A *lane* is one running request's row in those that outlast a step."""

    def __init__(self, models: Models, executors: Executors, shape: DraftShape, buckets: Sequence[Bucket]) -> None:
        config = models.config
        draft = models.draft
        self.executors = executors
        self.target = models.target.model
        self.backend = cast(CudaBackend, self.target.backend)
        self.draft = cast(CausalLM | Head, draft.model) if draft else None
        self.head = self.draft if isinstance(self.draft, Head) else None
        self.needs = DraftNeeds(taps=self.head.taps if self.head else (), keys=BIGRAM if self.head else UNIGRAM)
        self.page_size = config.page_size

        def zeros(*size: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=self.backend.device.place)

        lanes = shape.requests
        rows = max(bucket.rows for bucket in buckets)
        vocabulary = self.target.vocab_size
        # A lease may reach past the context by a step in flight, a root and the draft slots.
        assert config.context_length
        pages = -(-(config.context_length + 3 * MAX_TREE_NODES) // config.page_size)
        self.groups = len(executors.target.store.shape.groups)
        self.inbox = zeros(lanes * (RECORD.value + self.groups * (1 + pages)) + rows * (2 + -(-vocabulary // 32)))
        self._outbox = zeros(lanes * (1 + 2 * (MAX_TREE_NODES + 1)))
        self._latest = zeros(lanes, 2)
        kinds = (torch.int32, torch.float32, torch.int8)
        self.adjustments = sampling.Adjustments(*(zeros(lanes, vocabulary, dtype=kind) for kind in kinds))
        self._adjusted = zeros(rows, vocabulary, dtype=torch.float32)
        self.reported = torch.zeros_like(self._adjusted) if config.return_original_logprob else self._adjusted
        if draft:
            ids = draft.model.token_ids
            self._token_ids = None if ids is None else upload_ints(self.backend.device, ids)
            self._root_states = zeros(lanes, draft.state_width or 0, dtype=torch.float32)
            held = buffer_capacity(shape)
            self._growth = trees.Growth(
                zeros(*held), zeros(*held), zeros(*held, shape.width), zeros(*held, shape.width, dtype=torch.float32)
            )
            self._check_growth(lanes, shape.passes * shape.width)  # the worst round, before any can happen

    def outbox(self, bucket: Bucket) -> Tensor:
        """For each request: the drafts in its tree, then the accepted path's tokens and its nodes, padded with -1."""
        width = 1 + 2 * (bucket.size.depth + 1)
        return self._outbox[: bucket.requests * width].view(bucket.requests, width)

    def run(self, bucket: Bucket) -> None:
        size = bucket.size
        inbox = self.inbox
        planted = trees.plant(inbox, self._latest, bucket.requests, size.rows)
        if size.passes:
            self._grow(planted, size)
        target = self.executors.target
        layouts = self._lay_out(target, planted, planted.parents, range(size.rows), chain=size.rows <= 2)
        hidden, features = target.forward(DeviceStep(layouts, planted.tokens, taps=self.needs.taps))
        logits = on_device(self.target.project(hidden))
        if self.reported is not self._adjusted:
            self.reported[: len(logits)].copy_(logits)
        sampled = sampling.sample(
            logits, inbox, planted.tokens, planted.parents, layouts[0].positions, self.adjustments, self._adjusted
        )
        counts = self.adjustments.counts
        path = trees.accept(inbox, planted, sampled, self._latest, counts, self.outbox(bucket))
        if size.rows > 2:
            for group, store in target.store.kv_stores.items():
                assert isinstance(store, attention.KVStore)
                attention.move_slots(store, path.rows, path.targets, layouts[group].slots)
        self._extend(planted, path, features)

    def _grow(self, planted: trees.Trees, size: TreeSize) -> None:
        """Each pass expands the likeliest children of the pass before. The likeliest of all candidates get the rows."""
        draft = self.draft
        ops = self.backend
        inbox = self.inbox
        requests = len(planted.lanes)
        executor = self.executors.draft
        assert draft
        assert executor
        self._check_growth(requests, size.passes * size.width)
        if self.head:  # it read the root in the last step's draft-extend
            states = ops.take(self._root_states, planted.lanes)
        else:
            root = self._lay_out(executor, planted, planted.parents, range(1), chain=True)
            states = on_device(executor.forward(DeviceStep(root, planted.tokens[:, 0].contiguous())).hidden)
        for level in range(size.passes):
            # Ranking under the target's own noise keeps acceptance high at any temperature.
            noise = (inbox, planted.starts, level + 1)
            most = trees.MOST_WIDTH.value
            children = sampling.rank(
                on_device(draft.project(states)), size.width, most, _SHARPNESS, noise, self._token_ids
            )
            tokens, parent_rows = trees.grow(inbox, self._growth, children, self._token_ids, level, requests)
            if level + 1 < size.passes:
                nodes = range(level * size.width, (level + 1) * size.width)
                layouts = self._lay_out(
                    executor, planted, self._growth.parents, nodes, size.width == 1, shift=int(not self.head)
                )
                features = ops.take(states, parent_rows) if self.head else None
                states = on_device(executor.forward(DeviceStep(layouts, tokens, features=features)).hidden)
        trees.select(inbox, self._growth, planted, size.passes, size.width)

    def _extend(self, planted: trees.Trees, path: trees.Path, features: Any) -> None:
        """Write the draft's KV for every committed row, so that it never has to catch up."""
        if draft := self.executors.draft:
            layouts = self._lay_out(draft, planted, path.parents, range(path.parents.shape[1]), chain=True)
            if self.head:
                states = self.head.fuse(self.backend.take(features, path.rows))
                hidden = draft.forward(DeviceStep(layouts, path.following, path.last, features=states)).hidden
                rowwise.scatter(on_device(hidden), self._root_states, planted.lanes)
            else:
                draft.forward(DeviceStep(layouts, path.tokens, output_rows=path.last[:0]))

    def _lay_out(
        self,
        executor: Executor[Model],
        planted: trees.Trees,
        parents: Tensor,
        nodes: range,
        chain: bool,
        shift: int = 0,
    ) -> dict[int, Layout]:
        """Where the nodes' rows are, in each of the executor's cache groups."""
        return {
            group: trees.lay_out(self.inbox, planted.starts, parents, nodes, group, self.page_size, chain, shift)
            for group in executor.store.groups
        }

    def _check_growth(self, requests: int, entries: int) -> None:
        for name, buffer in self._growth._asdict().items():
            check_capacity(name, buffer.shape, requests, entries)
