"""The slow twin of every kernel, in plain, differentiable PyTorch. It computes in float32, whatever the format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tercel.backends import base
from tercel.backends.base import AttentionSpec, Floats, Halves, Ints, StoredArray, WeightFormat
from tercel.backends.noise import gumbel_noise
from tercel.backends.threads import thread_count
from tercel.core.errors import InvariantError, LoadError
from tercel.core.step import MAX_TREE_NODES, ROOT, Span, Step

F16_MAX = 65504.0


@dataclass(slots=True)
class Matrix:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    gated: bool = False


@dataclass(slots=True)
class Norm(base.Norm):
    weight: Tensor
    eps: float


@dataclass(slots=True)
class KVStore:
    slots: Tensor  # float16 [slot, layer, key or value, head, dimension]; a latent store has only keys
    page_size: int


@dataclass(slots=True)
class SpanView:
    """What a span's rows see. The rows are the indices in `written`."""

    rows: slice
    slots: Tensor  # by index
    positions: Tensor  # by index
    written: Tensor
    visible: Tensor  # [row, index]
    start: int


@dataclass(slots=True)
class Batch:
    store: KVStore
    spans: list[SpanView]
    positions: Tensor  # by row


class TorchBackend:
    instruction_set = "torch"

    def __init__(self, threads: int | None = None) -> None:
        self.threads = thread_count(threads)
        torch.set_num_threads(self.threads)

    def make_matrix(
        self,
        parts: Sequence[StoredArray],
        fmt: WeightFormat,
        *,
        bias: Floats | None = None,
        gated: bool = False,
        gains: Floats | None = None,
    ) -> Matrix:
        if fmt not in ("bf16", "f16", "f32"):
            raise LoadError(f"the torch backend has no {fmt} weights; they need the cpu backend")
        weight = torch.from_numpy(np.concatenate([part.astype(np.float32) for part in parts]))
        rounded = weight.to({"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}[fmt]).float()
        return Matrix(rounded, None if bias is None else self.from_numpy(bias), gated)

    def matrix_bytes(self, outputs: int, inputs: int, fmt: WeightFormat) -> int:
        return 4 * outputs * inputs

    def make_group(self, matrices: Sequence[Matrix]) -> list[Matrix]:
        return list(matrices)

    def make_norm(self, weight: Floats, eps: float) -> Norm:
        return Norm(self.from_numpy(weight), eps)

    def make_attention(self, spec: AttentionSpec) -> AttentionSpec:
        return spec

    def make_kv_store(self, layers: int, kv_heads: int, head_dim: int, pages: int, page_size: int) -> KVStore:
        untouched = np.zeros((pages * page_size, layers, 2, kv_heads, head_dim), np.float16)
        return KVStore(torch.from_numpy(untouched), page_size)

    def make_latent_store(self, layers: int, head_dim: int, pages: int, page_size: int) -> KVStore:
        return KVStore(torch.from_numpy(np.zeros((pages * page_size, layers, 1, 1, head_dim), np.float16)), page_size)

    def prepare(self, step: Step, store: KVStore, group: int = 0) -> Batch:
        views: list[SpanView] = []
        for span in step.spans:
            views.append(_view(span, store, group, first_row=views[-1].rows.stop if views else 0))
        positions = [position for view in views for position in view.positions[view.written].tolist()]
        return Batch(store, views, torch.tensor(positions, dtype=torch.long))

    def embed(self, matrix: Matrix, token_ids: Sequence[int] | Ints) -> Tensor:
        return functional.embedding(_indices(token_ids, len(matrix.weight), "token"), matrix.weight)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight

    def linear(self, x: Tensor, matrix: Matrix, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        y = functional.linear(x if norm is None else self.norm(x, norm), matrix.weight, matrix.bias)
        if matrix.gated:
            gate, up = y.chunk(2, -1)
            y = functional.silu(gate) * up
        return y if residual is None else residual + y

    def route(self, logits: Tensor, k: int, renormalise: bool) -> tuple[Ints, Tensor]:
        choices = _best(logits, k)
        shares = logits.gather(1, choices).softmax(-1) if renormalise else logits.softmax(-1).gather(1, choices)
        return choices.int().cpu().numpy(), shares

    def route_sigmoid(
        self, logits: Tensor, k: int, renormalise: bool, bias: Floats, groups: int, best_groups: int, scale: float
    ) -> tuple[Ints, Tensor]:
        scores = logits.sigmoid()
        biased = (scores + self.from_numpy(bias)).unflatten(1, (groups, -1))
        best = _best(biased.sort(descending=True).values[..., :2].sum(-1), best_groups)
        barred = biased.new_ones(biased.shape[:2], dtype=torch.bool).scatter(1, best, False)
        choices = _best(biased.masked_fill(barred[..., None], -math.inf).flatten(1), k)
        shares = scores.gather(1, choices)
        if renormalise:
            shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
        return choices.int().cpu().numpy(), shares * scale

    def grouped_linear(self, x: Tensor, group: list[Matrix], members: Ints, rows: Ints | None = None) -> Tensor:
        x = x if rows is None else self.take(x, rows.tolist())
        chosen = _indices(members.tolist(), len(group), "member")
        if len(chosen) != len(x):
            raise InvariantError(f"the number of members is {len(chosen)}, not {len(x)}")
        out = x.new_empty(len(x), len(group[0].weight) // (1 + group[0].gated))
        for member in chosen.unique().tolist():
            out[chosen == member] = self.linear(x[chosen == member], group[member])
        return out

    def mix(self, results: Tensor, shares: Tensor, residual: Tensor) -> Tensor:
        return residual + (torch.unflatten(results, 0, shares.shape) * shares[..., None]).sum(1)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def geglu(self, x: Tensor) -> Tensor:
        gates, partners = x.chunk(2, -1)
        return functional.gelu(gates, approximate="tanh") * partners

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return cap * torch.tanh(x / cap)

    def rotate(self, qkv: Tensor, attention: AttentionSpec, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values as [..., head, dimension], ready to attend. Rounding passes gradients through.

        Keys or values that `qkv` lacks have no heads.
        """
        heads = qkv.unflatten(-1, (-1, attention.head_dim))
        queries, keys, values = heads.tensor_split([attention.heads, attention.heads + attention.kv_heads], -2)
        angles = positions.float()[..., None, None] * torch.tensor(attention.frequencies, device=qkv.device)
        cos = angles.cos() * attention.rotary_scale
        sin = angles.sin() * attention.rotary_scale
        half = len(attention.frequencies)

        def normed(x: Tensor, norm: base.Norm | None) -> Tensor:
            assert norm is None or isinstance(norm, Norm)
            return x if norm is None else self.norm(x, norm)

        def rotated(x: Tensor, norm: base.Norm | None) -> Tensor:
            first, second, rest = normed(x, norm).split([half, half, attention.head_dim - 2 * half], -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)

        def rounded(x: Tensor) -> Tensor:
            return x.detach().clamp(-F16_MAX, F16_MAX).half().float() + (x - x.detach())

        keys = rounded(rotated(keys, attention.key_norm))
        values = rounded(normed(values, attention.value_norm))
        return rotated(queries, attention.query_norm), keys, values

    def attend(self, qkv: Tensor, attention: AttentionSpec, batch: Batch) -> Tensor:
        """Gradients reach the keys and values of a span's own rows, but not those in the store."""
        queries, keys, values = self.rotate(qkv, attention, batch.positions)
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
            weights = scores.masked_fill(~visible[:, seen], -math.inf).softmax(-1)
            outputs.append(torch.einsum("hgri,ihd->rhgd", weights, values).flatten(1, 2))
        return torch.cat(outputs).flatten(1)

    def move_slots(self, store: KVStore, sources: Sequence[int], targets: Sequence[int]) -> None:
        _indices([*sources, *targets], len(store.slots), "slot")
        for source, target in zip(sources, targets, strict=True):
            store.slots[target] = store.slots[source]

    def export_pages(self, store: KVStore, pages: Sequence[int], out: Halves) -> None:
        paged, numbers = _paged(store, pages, len(out))
        out[:] = paged[numbers].flatten().numpy().view(np.uint16)

    def import_pages(self, store: KVStore, pages: Sequence[int], data: Halves) -> None:
        paged, numbers = _paged(store, pages, len(data))
        paged[numbers] = torch.tensor(data.view(np.float16)).view(len(pages), paged.shape[1])

    def take(self, x: Tensor, rows: Sequence[int] | Ints | None) -> Tensor:
        return x if rows is None else x[_indices(rows, len(x), "row")]

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(parts), axis)

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        return list(x.split(list(widths), 1))

    def reshape(self, x: Tensor, width: int) -> Tensor:
        return x.reshape(-1, width)

    def to_numpy(self, x: Tensor) -> Floats:
        return x.detach().cpu().numpy()

    def from_numpy(self, x: Floats) -> Tensor:
        return torch.tensor(x, dtype=torch.float32)

    def sample(self, logits: Floats, temperature: float, top_k: int, top_p: float, min_p: float, key: int) -> int:
        if not np.isfinite(logits.max()):
            return -1
        if temperature == 0:
            return int(logits.argmax())
        ranking = np.argsort(-logits, kind="stable").astype(np.int32)
        ranked = logits[ranking].astype(np.float64)
        odds = np.exp((ranked - ranked[0]) / temperature)
        allowed = odds >= min_p
        if top_p < 1:
            allowed &= odds.cumsum() - odds < top_p * odds.sum()
        if top_k > 0:
            allowed[top_k:] = False
        allowed[0] = True
        scores = np.where(allowed, ranked + temperature * gumbel_noise(key, ranking), -np.inf)
        return int(ranking[scores == scores.max()].min())

    def top_logprobs(self, logits: Floats, temperature: float, k: int) -> tuple[float, list[int]]:
        if not np.isfinite(logits.max()):
            return math.nan, []
        log_total = torch.logsumexp(torch.tensor(logits, dtype=torch.float64) / temperature, 0)
        return float(log_total), np.argsort(-logits, kind="stable")[:k].tolist()

    def rank_drafts(
        self,
        logits: Floats,
        k: int,
        temperatures: Sequence[float],
        keys: Sequence[int],
        sharpness: float,
        token_ids: Ints | None = None,
    ) -> tuple[list[list[int]], list[list[float]]]:
        ids = np.arange(logits.shape[1], dtype=np.int32) if token_ids is None else token_ids
        tokens = []
        probabilities = []
        for row, temperature, key in zip(logits, temperatures, keys, strict=True):
            scores = row + temperature * gumbel_noise(key, ids)
            best = np.lexsort((ids, -scores))[: k if np.isfinite(row.max()) else 0]
            tokens.append(ids[best].tolist())
            probabilities.append(torch.from_numpy(sharpness * scores).softmax(0).numpy()[best].tolist())
        return tokens, probabilities


def _indices(values: Sequence[int] | Ints, limit: int, what: str) -> Tensor:
    for value in values:
        if not 0 <= value < limit:
            raise InvariantError(f"{what} {value} is outside [0, {limit})")
    return torch.tensor(values, dtype=torch.long)


def _best(scores: Tensor, k: int) -> Tensor:
    """Each row's k best columns, in ascending order."""
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :k].sort().values


def _visible(span: SpanView, attention: AttentionSpec) -> Tensor:
    visible = span.visible
    latest = span.positions[span.written, None]
    if attention.prefix_only:
        visible = visible & (span.positions < span.start)
        latest = torch.full_like(latest, span.start - 1)
    return visible if attention.window is None else visible & (span.positions > latest - attention.window)


def _paged(store: KVStore, pages: Sequence[int], size: int) -> tuple[Tensor, Tensor]:
    """The store with one row for each page, and the rows that `size` values fill."""
    paged = store.slots.view(len(store.slots) // store.page_size, -1)
    if size != len(pages) * paged.shape[1]:
        raise InvariantError(f"the size of the pages' data is {size}, not {len(pages) * paged.shape[1]}")
    return paged, _indices(pages, len(paged), "page")


def _view(span: Span, store: KVStore, group: int, first_row: int) -> SpanView:
    shared = span.start + span.run
    nodes = len(span.parents)
    rows = len(span.tokens)
    end = shared + nodes
    size = store.page_size
    if min(span.start, span.run) < 0 or nodes > MAX_TREE_NODES or not span.run <= rows <= span.run + nodes:
        raise InvariantError(f"a span at {span.start} has {rows} tokens for a run of {span.run} and {nodes} nodes")
    if end > min(span.leased, len(span.page_tables[group]) * size):
        raise InvariantError(f"the span's length {end} is outside its lease or its pages")
    pages = _indices(span.page_tables[group][: -(-end // size)], len(store.slots) // size, "page")

    ancestry = torch.eye(nodes, dtype=torch.bool)
    for node, parent in enumerate(span.parents):
        if not ROOT <= parent < node:
            raise InvariantError(f"parent {parent} is outside [{ROOT}, {node})")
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
