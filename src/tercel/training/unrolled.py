"""The backend that a head is trained on: parameters that learn, and attention over unrolled draft steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from tercel.backends.base import AttentionSpec, Batch, Ints, Matrix, Norm
from tercel.layers.sharding import WHOLE
from tercel.layers.weights import Weights

_TILE = 128  # rows. Attention runs on whole tiles, so that it has few distinct shapes


@dataclass(slots=True)
class TorchMatrix(Matrix):
    weight: Tensor
    gate: Tensor | None = None


@dataclass(slots=True)
class TorchNorm(Norm):
    weight: Tensor
    eps: float


@dataclass(slots=True)
class Chains(Batch):
    """The batch of an unrolled draft step. A chain of drafts starts at each row, and only some continue at each step.

    At step 0, a row sees its conversation up to itself. At later steps it sees the same, and its own earlier steps.
    """

    first_rows: Tensor  # of each chain's conversation
    positions: Tensor
    origins: Tensor  # the row at which each chain started, ascending
    context: tuple[Tensor, Tensor] | None = None  # step 0's keys and values, [kv heads, rows, head_dim]
    own: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # those of later steps, for each chain

    def continued(self, kept: Tensor) -> "Chains":
        own = [(keys.index_select(1, kept), values.index_select(1, kept)) for keys, values in self.own]
        return Chains(self.first_rows[kept], self.positions[kept] + 1, self.origins[kept], self.context, own)


class UnrolledBackend:
    """The operations that a one-layer head's `fuse_separate` and `advance` use, in one float format throughout."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def make_attention(self, spec: AttentionSpec) -> AttentionSpec:
        return spec

    def embed(self, matrix: TorchMatrix, token_ids: Tensor) -> Tensor:
        return functional.embedding(token_ids, matrix.weight).to(self.dtype)

    def norm(self, x: Tensor, norm: TorchNorm) -> Tensor:
        length: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float()
        return x * (length.square() / x.shape[-1] + norm.eps).rsqrt().to(x.dtype) * norm.weight

    def linear(
        self, x: Tensor, matrix: TorchMatrix, norm: TorchNorm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        x = x if norm is None else self.norm(x, norm)
        y = functional.linear(x, matrix.weight)
        if matrix.gate is not None:
            y = functional.silu(functional.linear(x, matrix.gate)) * y
        return y if residual is None else y + residual

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(parts), axis)

    def attend(self, qkv: Tensor, spec: AttentionSpec, chains: Chains) -> Tensor:
        rows = len(qkv)
        group = spec.heads // spec.kv_heads
        turned, values = qkv.view(rows, -1, spec.head_dim).split([spec.heads + spec.kv_heads, spec.kv_heads], 1)
        queries, keys = self._rotate(turned, chains.positions, spec).split([spec.heads, spec.kv_heads], 1)
        entry = keys.transpose(0, 1).contiguous(), values.transpose(0, 1).contiguous()
        if chains.context is None:
            chains.context = entry
        else:
            chains.own.append(entry)
        queries = queries.unflatten(1, (spec.kv_heads, group)).transpose(0, 1).flatten(1, 2)
        context_keys = chains.context[0].split(_TILE, 1)
        context_values = chains.context[1].split(_TILE, 1)
        own = [(keys.split(_TILE, 1), values.split(_TILE, 1)) for keys, values in chains.own]
        starts = chains.first_rows[::_TILE].tolist()
        ends = chains.origins[_TILE - 1 :: _TILE].tolist()
        attended = []
        for tile, tile_queries in enumerate(queries.split(_TILE * group, 1)):
            seen = slice(starts[tile] // _TILE, ends[tile] // _TILE + 1)
            keys = torch.cat([*context_keys[seen], *(keys[tile] for keys, _ in own)], 1)
            values = torch.cat([*context_values[seen], *(values[tile] for _, values in own)], 1)
            mask = self._mask(chains, tile, seen).repeat_interleave(group, 0)
            scores = torch.baddbmm(mask, tile_queries, keys.mT, alpha=spec.head_dim**-0.5)
            attended.append((scores.softmax(-1) @ values).unflatten(1, (_TILE, group)).transpose(0, 1))
        return torch.cat(attended).flatten(1)

    def _mask(self, chains: Chains, tile: int, seen: slice) -> Tensor:
        rows = slice(tile * _TILE, (tile + 1) * _TILE)
        keys = torch.arange(seen.start * _TILE, seen.stop * _TILE, device=self.device)
        context = (chains.first_rows[rows, None] <= keys) & (keys <= chains.origins[rows, None])
        itself = torch.eye(_TILE, dtype=torch.bool, device=self.device)
        visible = torch.cat([context, *[itself] * len(chains.own)], 1)
        return torch.full_like(visible, -torch.inf, dtype=self.dtype).masked_fill_(visible, 0)

    def _rotate(self, x: Tensor, positions: Tensor, spec: AttentionSpec) -> Tensor:
        angles = positions[:, None, None] * torch.from_numpy(spec.frequencies).to(self.device)
        cos = angles.cos().to(self.dtype)
        sin = angles.sin().to(self.dtype)
        return x * torch.cat([cos, cos], -1) + x.roll(spec.head_dim // 2, -1) * torch.cat([-sin, sin], -1)


class TrainableWeights:
    """Makes a parameter for whatever the head asks for. Matrices start as zeros, and norms as ones."""

    def __init__(self, backend: UnrolledBackend) -> None:
        self.backend = backend
        self.sharding = WHOLE
        self.parameters: dict[str, Tensor] = {}  # stacked matrices go by their parts' names, joined by +
        self.tensors: dict[str, Tensor] = {}  # views of the parameters, under their names in a checkpoint

    def for_head(self) -> Weights:
        """Cast to `Weights`. That is safe, since a new head's one dense layer uses only what this class has."""
        return cast(Weights, self)

    def matrix(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        rows: Ints | None = None,
        after_norm: str | None = None,
    ) -> TorchMatrix:
        assert not bias
        assert rows is None
        if not gated:
            return TorchMatrix(self._parameter(outputs, torch.zeros(sum(outputs.values()), inputs)))
        gate, up = (self._parameter({name: size}, torch.zeros(size, inputs)) for name, size in outputs.items())
        return TorchMatrix(up, gate)

    def norm(self, name: str, size: int, eps: float) -> TorchNorm:
        return TorchNorm(self._parameter({name: size}, torch.ones(size)), eps)

    def _parameter(self, parts: Mapping[str, int], value: Tensor) -> Tensor:
        value = value.to(self.backend.device, self.backend.dtype)
        for name, view in zip(parts, value.detach().split(list(parts.values())), strict=True):
            self.tensors[f"{name}.weight"] = view
        self.parameters["+".join(parts)] = value.requires_grad_()
        return value
