"""A decoding step as the device runs it: draft, verify, sample, accept, commit and draft-extend.

`DeviceRound.run` is what a graph captures. It reads the input buffer, writes the output buffer, and never waits.
"""

from dataclasses import replace

import torch
from torch import Tensor

from tercel.backends.cuda import attention, sampling
from tercel.backends.cuda.backend import CudaBackend, on_device
from tercel.backends.cuda.inputs import RECORD
from tercel.backends.cuda.layout import DeviceStep
from tercel.backends.cuda.round_chains import MOST_TABLE_WORDS, replay_paths, walk_trees
from tercel.backends.cuda.states import StateStore
from tercel.backends.cuda.trees import accept, init_trees
from tercel.core.step import MAX_TREE_NODES
from tercel.drafting.algorithms.dflash import BlockDraft
from tercel.drafting.buckets import Bucket, list_buckets
from tercel.drafting.shape import DraftShape
from tercel.runner.graph.blocks import BlockDeviceDrafter
from tercel.runner.graph.drafting import DeviceDrafter, lay_out_groups
from tercel.runner.loading import Executors, Models


class DeviceRound:
    """Runs a round of any bucket, and owns the static buffers.

    A *request slot* is one running request's row in the buffers that outlast a round.
    """

    def __init__(self, models: Models, executors: Executors, backend: CudaBackend) -> None:
        config = models.config
        device = backend.device
        self.executors = executors
        self.device = device
        self.faults = backend.faults
        self.target = models.target.model
        self.pool_shape = executors.target.store.shape
        self.mask_words = -(-self.target.vocab_size // 32)  # in one node's mask of allowed tokens
        self.taps = models.draft.taps if models.draft else ()
        self.draft_is_lazy = config.algorithm.lazy_cache
        self.drafter: DeviceDrafter | None = None
        shape = DraftShape.from_config(config)
        block_slots = 0
        if isinstance(models.draft, BlockDraft) and executors.draft:
            shape = replace(shape, passes=models.draft.model.drafts)
            block_slots = models.draft.slots
            self.drafter = BlockDeviceDrafter(models.draft, executors.draft, shape, device)
        elif models.draft and executors.draft:
            self.drafter = DeviceDrafter(models.draft, executors.draft, shape, device)
        self.buckets = list_buckets(shape, config.algorithm, config.speculative_adaptive, block_slots)

        def zeros(*size: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=device.place)

        requests = config.max_running_requests
        rows = max(bucket.rows for bucket in self.buckets)
        vocabulary = self.target.vocab_size
        # A lease may reach past the context by a step in flight, a root and the draft slots.
        assert config.context_length
        pages = -(-(config.context_length + 3 * MAX_TREE_NODES) // config.page_size)
        request_words = RECORD.value + len(self.pool_shape.groups) * (1 + pages) + MOST_TABLE_WORDS
        row_words = 2 + self.mask_words  # a token, a parent and a mask
        self.inputs = zeros(requests * request_words + rows * row_words)
        self._outputs = zeros(requests * (1 + 2 * (MAX_TREE_NODES + 1)))
        self._next_roots = zeros(requests, 2)
        self.adjustments = sampling.Adjustments(
            counts=zeros(requests, vocabulary),
            biases=zeros(requests, vocabulary, dtype=torch.float32),
            ends=zeros(requests, vocabulary, dtype=torch.int8),
        )
        self._adjusted = zeros(rows, vocabulary, dtype=torch.float32)
        # The logits from which logprobs are reported.
        self.reported = torch.zeros_like(self._adjusted) if config.return_original_logprob else self._adjusted

    def outputs(self, bucket: Bucket) -> Tensor:
        """For each request: the number of drafts, then the accepted path's tokens and its nodes, padded with -1."""
        width = 1 + 2 * (bucket.size.depth + 1)
        return self._outputs[: bucket.requests * width].view(bucket.requests, width)

    def run(self, bucket: Bucket) -> None:
        size = bucket.size
        target = self.executors.target
        trees = init_trees(self.inputs, self.faults, self._next_roots, bucket.requests, size.rows)
        if self.drafter and size.passes:
            self.drafter.grow(trees, size)
        may_branch = size.rows > 2
        layouts = lay_out_groups(target.store, trees, trees.parents, range(size.rows), chain=not may_branch)
        walks = None
        if states := target.store.states:
            assert isinstance(states.store, StateStore)
            walks = walk_trees(trees, states.store, states.group)
        step = DeviceStep(layouts, trees.tokens, taps=self.taps)
        hidden, features = self.target.forward(step, target.store.prepare(step, walks))
        logits = on_device(self.target.project(hidden))
        if self.reported is not self._adjusted:
            self.reported[: len(logits)].copy_(logits)
        positions = next(iter(layouts.values())).positions
        sampled = sampling.sample(
            logits, self.inputs, trees.tokens, trees.parents, positions, self.adjustments, self._adjusted
        )
        path = accept(trees, sampled, self._next_roots, self.adjustments.counts, self.outputs(bucket))
        if may_branch:  # a chain's KV is already in place
            for group, store in target.store.kv_stores.items():
                assert isinstance(store, attention.KVStore)
                attention.move_slots(store, path.rows, path.targets, layouts[group].slots)
        if states and walks:
            replay_paths(trees, path, walks, states.group)
        if self.drafter and (size.passes or not self.draft_is_lazy):
            self.drafter.extend(trees, path, features)
