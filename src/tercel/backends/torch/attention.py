"""Paged tree attention, with an explicit mask for each span."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tercel.backends import base
from tercel.backends.base import AttentionSpec, Floats
from tercel.backends.checks import check_span
from tercel.backends.torch.common import Norm, index_tensor, rms_norm
from tercel.core.step import ROOT, Span, Step

F16_MAX = 65504.0


@dataclass(slots=True)
class KVStore:
    slots: Tensor  # float16 [slot, layer, key or value, head, dimension]; a latent store has only keys
    page_size: int


@dataclass(slots=True)
class SpanView:
    """What a span's rows see. An index is a token's place in its request, as in `Span`."""

    rows: slice
    slots: Tensor  # by index
    positions: Tensor  # by index
    written: Tensor  # the index of each row
    visible: Tensor  # [row, index]
    start: int


@dataclass(slots=True)
class Batch:
    store: KVStore
    spans: list[SpanView]
    positions: Tensor  # by row


def prepare(step: Step, store: KVStore, group: int = 0) -> Batch:
    views: list[SpanView] = []
    for span in step.spans:
        views.append(_view(span, store, group, first_row=views[-1].rows.stop if views else 0))
    positions = [position for view in views for position in view.positions[view.written].tolist()]
    return Batch(store, views, torch.tensor(positions, dtype=torch.long))


def _rotate(qkv: Tensor, attention: AttentionSpec, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return queries, keys and values as [..., head, dimension], ready to attend.

    Keys and values are rounded to float16, with a straight-through gradient. If `qkv` has no keys or no values, that
    result has zero heads.
    """
    heads = qkv.unflatten(-1, (-1, attention.head_dim))
    queries, keys, values = heads.tensor_split([attention.heads, attention.heads + attention.kv_heads], -2)
    angles = positions.float()[..., None, None] * torch.tensor(attention.frequencies, device=qkv.device)
    cos = angles.cos() * attention.rotary_scale
    sin = angles.sin() * attention.rotary_scale
    half = len(attention.frequencies)

    def normed(x: Tensor, norm: base.Norm | None) -> Tensor:
        assert norm is None or isinstance(norm, Norm)
        return x if norm is None else rms_norm(x, norm)

    def rotated(x: Tensor, norm: base.Norm | None) -> Tensor:
        first, second, rest = normed(x, norm).split([half, half, attention.head_dim - 2 * half], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def rounded(x: Tensor) -> Tensor:
        return x.detach().clamp(-F16_MAX, F16_MAX).half().float() + (x - x.detach())

    keys = rounded(rotated(keys, attention.key_norm))
    values = rounded(normed(values, attention.value_norm))
    queries = rotated(queries, attention.query_norm)
    if attention.query_scaling:
        beta, length = attention.query_scaling
        queries = queries * (1 + beta * (positions // length).float().log1p())[..., None, None]
    return queries, keys, values


def attend(qkv: Tensor, attention: AttentionSpec, batch: Batch) -> Tensor:
    """Store the rows' KV, and attend. Gradients reach the KV of a span's own rows, but not the KV in the store."""
    queries, keys, values = _rotate(qkv, attention, batch.positions)
    stored = batch.store.slots[:, attention.layer]
    fresh = torch.stack([keys, values][: stored.shape[1]], 1)
    for span in batch.spans if attention.writes else ():
        stored[span.slots[span.written]] = fresh[span.rows].detach().half()

    outputs = [queries[:0]]
    for span in batch.spans:
        visible = _visible(span, attention)
        entries = stored[span.slots].float()
        if attention.writes:
            entries = entries.index_copy(0, span.written, fresh[span.rows])
        seen = visible.any(0)
        keys = entries[seen, 0]
        values = entries[seen, -1]
        scores = torch.einsum("rhgd,ihd->hgri", queries[span.rows].unflatten(1, (attention.kv_heads, -1)), keys)
        scores = scores * attention.score_scale if attention.score_scale else scores / math.sqrt(attention.head_dim)
        weights = _softmax(scores.masked_fill(~visible[:, seen], -math.inf), attention.sinks)
        outputs.append(torch.einsum("hgri,ihd->rhgd", weights, values).flatten(1, 2))
    return torch.cat(outputs).flatten(1)


def _softmax(scores: Tensor, sinks: Floats | None) -> Tensor:
    """Turn scores, as [KV head, query head of that KV head, row, index], into weights."""
    if sinks is None:
        return scores.softmax(-1)
    column = scores.new_tensor(sinks).view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1]


def _visible(span: SpanView, attention: AttentionSpec) -> Tensor:
    """Narrow the span's mask to what this layer sees."""
    visible = span.visible
    latest = span.positions[span.written, None]
    if attention.prefix_only:
        visible = visible & (span.positions < span.start)
        latest = torch.full_like(latest, span.start - 1)
    return visible if attention.window is None else visible & (span.positions > latest - attention.window)


def _view(span: Span, store: KVStore, group: int, first_row: int) -> SpanView:
    shared = span.start + span.run
    nodes = len(span.parents)
    rows = len(span.tokens)
    end = shared + nodes
    size = store.page_size
    check_span(span, group, size)
    pages = index_tensor(span.page_tables[group][: -(-end // size)], len(store.slots) // size, "page")

    ancestry = torch.eye(nodes, dtype=torch.bool)
    for node, parent in enumerate(span.parents):
        if parent != ROOT:
            ancestry[node] |= ancestry[parent]

    indices = torch.arange(end)
    first_new_node = nodes - (rows - span.run)
    written = torch.cat([indices[span.start : shared], indices[shared + first_new_node :]])
    visible = indices <= written[:, None]
    visible[span.run :, shared:] = ancestry[first_new_node:]
    positions = torch.cat([indices[:shared], shared + ancestry.sum(1) - 1])
    slots = pages[indices // size] * size + indices % size
    return SpanView(slice(first_row, first_row + rows), slots, positions, written, visible, span.start)
