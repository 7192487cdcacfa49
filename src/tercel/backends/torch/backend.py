"""The `torch` backend: its products, routing and small operations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tercel.backends.base import AttentionSpec, Floats, Halves, Ints, StoredArray, WeightFormat
from tercel.backends.checks import checked_indices
from tercel.backends.threads import thread_count
from tercel.backends.torch import attention, delta_net, sampling
from tercel.backends.torch.attention import KVStore
from tercel.backends.torch.common import Norm, index_tensor, rms_norm
from tercel.core.errors import InvariantError, LoadError


@dataclass(slots=True)
class Matrix:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    gated: bool = False


class TorchBackend:
    instruction_set = "torch"
    kernel_version = f"torch {torch.__version__} {torch.backends.cpu.get_cpu_capability()}"

    prepare = staticmethod(attention.prepare)
    attend = staticmethod(attention.attend)
    make_state_store = staticmethod(delta_net.make_state_store)
    make_delta_net = staticmethod(delta_net.make_delta_net)
    prepare_walks = staticmethod(delta_net.prepare_walks)
    replay = staticmethod(delta_net.replay)
    export_state = staticmethod(delta_net.export_state)
    import_state = staticmethod(delta_net.import_state)
    delta_net = staticmethod(delta_net.delta_net)
    sample = staticmethod(sampling.sample)
    top_logprobs = staticmethod(sampling.top_logprobs)
    rank_drafts = staticmethod(sampling.rank_drafts)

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

    def embed(self, matrix: Matrix, token_ids: Sequence[int] | Ints) -> Tensor:
        return functional.embedding(index_tensor(token_ids, len(matrix.weight), "token"), matrix.weight)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x, norm)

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
        chosen = index_tensor(members.tolist(), len(group), "member")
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

    def clamped_swiglu(self, x: Tensor, limit: float, alpha: float) -> Tensor:
        gates, partners = x.chunk(2, -1)
        gates = gates.clamp(max=limit)
        return (partners.clamp(-limit, limit) + 1) * gates * torch.sigmoid(alpha * gates)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return x * gates.sigmoid()

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return cap * torch.tanh(x / cap)

    def move_slots(self, store: KVStore, sources: Sequence[int], targets: Sequence[int]) -> None:
        checked_indices([*sources, *targets], len(store.slots), "slot")
        for source, target in zip(sources, targets, strict=True):
            store.slots[target] = store.slots[source]

    def export_pages(self, store: KVStore, pages: Sequence[int], out: Halves) -> None:
        paged, numbers = _paged(store, pages, len(out))
        out[:] = paged[numbers].flatten().numpy().view(np.uint16)

    def import_pages(self, store: KVStore, pages: Sequence[int], data: Halves) -> None:
        paged, numbers = _paged(store, pages, len(data))
        paged[numbers] = torch.tensor(data.view(np.float16)).view(len(pages), paged.shape[1])

    def take(self, x: Tensor, rows: Sequence[int] | Ints | None) -> Tensor:
        return x if rows is None else x[index_tensor(rows, len(x), "row")]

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

    def make_array(self, values: StoredArray) -> StoredArray:
        return values

    def arange(self, count: int) -> Ints:
        return np.arange(count, dtype=np.int32)

    as_array = to_numpy
    from_array = from_numpy


def _best(scores: Tensor, k: int) -> Tensor:
    """Return each row's k best columns, in ascending order."""
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :k].sort().values


def _paged(store: KVStore, pages: Sequence[int], size: int) -> tuple[Tensor, Tensor]:
    """Return the store viewed with one row for each page, and `pages` as a tensor. They must hold `size` values."""
    paged = store.slots.view(len(store.slots) // store.page_size, -1)
    if size != len(pages) * paged.shape[1]:
        raise InvariantError(f"the size of the pages' data is {size}, not {len(pages) * paged.shape[1]}")
    return paged, index_tensor(pages, len(paged), "page")
