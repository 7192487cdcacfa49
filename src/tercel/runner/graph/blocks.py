"""A block drafter's part of a round: one pass over each request's block, and then a beam search over its scores."""

import torch
import triton
from torch import Tensor

from tercel.backends.cuda import sampling
from tercel.backends.cuda.backend import on_device
from tercel.backends.cuda.device import Gpu
from tercel.backends.cuda.inputs import MODEL_DRAFTS, NODES, RECORD
from tercel.backends.cuda.layout import DeviceStep
from tercel.backends.cuda.trees import ABSENT, Trees, grow, select
from tercel.drafting.algorithms.dflash import BlockDraft
from tercel.drafting.buckets import TreeSize
from tercel.drafting.shape import DraftShape
from tercel.layers.block_attention import BlockBatches
from tercel.models.base import Model
from tercel.models.dflash.links import CandidateSelector, MarkovHead
from tercel.models.executor import Executor
from tercel.runner.graph.drafting import DeviceDrafter, lay_out_groups


class BlockDeviceDrafter(DeviceDrafter):
    def __init__(self, draft: BlockDraft, executor: Executor[Model], shape: DraftShape, device: Gpu) -> None:
        super().__init__(draft, executor, shape, device)
        self._block_model = draft.model

    def grow(self, trees: Trees, size: TreeSize) -> None:
        """Fill the trees from one pass. Row `depth` of a block scores the children of every node at that depth."""
        model = self._block_model
        requests = len(trees.starts)
        self._check_buffers(requests, size.passes * size.width)
        hidden = self._predict(trees)
        logits = on_device(model.project(hidden)).view(requests, model.drafts, -1)
        hidden = hidden.view(requests, model.drafts, -1)
        previous = trees.tokens[:, 0].contiguous()
        for depth in range(size.passes):
            own_hidden = hidden[:, depth].contiguous()
            children = self._children(trees, own_hidden, logits[:, depth].contiguous(), previous, depth, size.width)
            previous, _ = grow(trees, self._buffers, children, self._token_ids, depth)
        select(trees, self._buffers, size.passes, size.width)

    def _predict(self, trees: Trees) -> Tensor:
        model = self._block_model
        store = self.executor.store
        requests = len(trees.starts)
        rows = range(model.block_size)
        records = trees.inputs[: requests * RECORD.value].view(requests, -1)
        chain = torch.arange(-1, model.block_size - 1, dtype=torch.int32, device=records.device)
        parents = torch.where(records[:, NODES.value, None] == MODEL_DRAFTS.value, chain, ABSENT.value)
        tokens = torch.full_like(parents, model.config.mask_token)
        tokens[:, 0] = trees.tokens[:, 0]
        inside, after = (
            store.prepare(DeviceStep(lay_out_groups(store, trees, parents, rows, chain=True, shift=shift), tokens))
            for shift in (0, model.block_size)
        )
        return on_device(model.predict(tokens, list(map(BlockBatches, inside, after))))

    def _children(
        self, trees: Trees, hidden: Tensor, logits: Tensor, previous: Tensor, depth: int, width: int
    ) -> sampling.Ranking:
        """Rank the children of the nodes whose tokens are `previous`. `hidden` and `logits` have a row per request."""
        link = self._block_model.link
        nodes = len(previous) // len(logits)
        if link is None:
            shared = self._rank(trees, logits, width, depth)
            return sampling.Ranking(*(tensor.repeat_interleave(nodes, 0) for tensor in shared))
        if isinstance(link, MarkovHead):
            bias = on_device(link.bias(hidden.repeat_interleave(nodes, 0), previous))
            return self._rank(trees, logits.repeat_interleave(nodes, 0) + bias, width, depth)
        return self._rank(trees, self._select(link, trees, hidden, logits, previous, depth), width, depth)

    def _select(
        self, link: CandidateSelector, trees: Trees, hidden: Tensor, logits: Tensor, previous: Tensor, depth: int
    ) -> Tensor:
        """Return each node's scores, of which only the row's best candidates are finite."""
        vocabulary = logits.shape[1]
        count = min(link.top_k, vocabulary)
        ranked = self._rank(trees, logits, count, depth, most=triton.next_power_of_2(count))
        columns = ranked.columns.clamp(max=vocabulary - 1)  # a row of NaN has no columns
        tokens = columns if self._token_ids is None else self._token_ids[columns]
        scores = logits.gather(1, columns.long())[:, None] + link.bias(hidden, previous, tokens)
        spread = logits.new_full((*scores.shape[:2], vocabulary), -torch.inf)
        return spread.scatter_(2, columns.long()[:, None].expand_as(scores), scores).flatten(0, 1)
