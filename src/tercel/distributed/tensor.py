"""Tensor parallelism: the ranks of an attention group each hold a share of every dense layer.

Every matrix is cut by its outputs, and the pieces of the result are gathered. That takes four exchanges a layer where
summing partial results would take two, but no sum changes its order, so float weights give the bits
of a single rank. Quantised ones do not, because each share is quantised by itself.
"""

import copy
import dataclasses
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from numpy.typing import NDArray

from tercel.backends.base import Attention, AttentionSpec, Backend, Batch, Matrix, Norm, Tensor
from tercel.core.errors import LoadError
from tercel.distributed.collective import Collective, as_rows, as_tensor
from tercel.distributed.layout import share_of
from tercel.layers.weights import Weights
from tercel.loader.checkpoint import Checkpoint, StoredTensor
from tercel.models.config import ModelConfig

_SHARDED = re.compile(r"model\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj")


@dataclasses.dataclass(slots=True)
class Shard(Matrix):
    matrix: Matrix
    outputs: int | None  # of the whole; None for queries, keys and values, which stay on the rank of their heads


@dataclasses.dataclass(slots=True)
class AttentionShard(Attention):
    attention: Attention
    outputs: int  # of the whole


def shard_checkpoint(checkpoint: Checkpoint, config: ModelConfig, group: Collective) -> Checkpoint:
    """With only this rank's share of the dense layers. The new names keep the ranks apart in the weight cache."""
    if config.latent or config.gemma:
        raise LoadError(
            f"tensor parallelism is not supported for {config.architecture}: set --attn-dp-size to --tp-size"
        )
    if config.kv_heads % group.size:
        raise LoadError(f"{group.size} ranks in an attention group cannot share {config.kv_heads} KV heads evenly")
    share = copy.copy(checkpoint)
    share.tensors = dict(checkpoint.tensors)
    for name, tensor in checkpoint.tensors.items():
        module, _, kind = name.rpartition(".")
        if _SHARDED.fullmatch(module):
            rows = share_of(tensor.shape[0], group.rank, group.size)
            del share.tensors[name]
            share.tensors[f"{_shard_name(module, group)}.{kind}"] = StoredTensor(
                (len(rows), *tensor.shape[1:]), tensor.dtype, partial(_read_rows, tensor, rows)
            )
    return share


class ShardedWeights:
    """`Weights` from a checkpoint that `shard_checkpoint` has cut."""

    def __init__(self, whole: Weights, group: Collective) -> None:
        self.backend = ShardedBackend(whole.backend, group)
        self._whole = whole
        self._group = group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)

    def matrix(self, outputs: Mapping[str, int], inputs: int, **options: Any) -> Matrix:
        (first, size) = next(iter(outputs.items()))
        group = self._group
        if not _SHARDED.fullmatch(first):
            return self._whole.matrix(outputs, inputs, **options)
        shares = {
            _shard_name(name, group): len(share_of(count, group.rank, group.size)) for name, count in outputs.items()
        }
        return Shard(self._whole.matrix(shares, inputs, **options), None if first.endswith("q_proj") else size)


class ShardedBackend:
    """A `Backend` whose operations take and give whole tensors, and compute only this rank's share of them."""

    def __init__(self, whole: Backend, group: Collective) -> None:
        self._ops = whole
        self._group = group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def make_attention(self, spec: AttentionSpec) -> Attention:
        size = self._group.size
        own = dataclasses.replace(spec, heads=spec.heads // size, kv_heads=spec.kv_heads // size)
        return AttentionShard(self._ops.make_attention(own), spec.heads * spec.head_dim)

    def attend(self, qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
        assert isinstance(attention, AttentionShard)
        return self._join(self._ops.attend(qkv, attention.attention, batch), attention.outputs)

    def linear(self, x: Tensor, matrix: Matrix, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        ops = self._ops
        if not isinstance(matrix, Shard):
            return ops.linear(x, matrix, norm, residual)
        if matrix.outputs is None:
            return ops.linear(x, matrix.matrix, norm)
        if residual is not None:
            own = share_of(matrix.outputs, self._group.rank, self._group.size)
            residual = as_tensor(ops, as_rows(ops, residual)[:, own.start : own.stop])
        return self._join(ops.linear(x, matrix.matrix, norm, residual), matrix.outputs)

    def _join(self, part: Tensor, width: int) -> Tensor:
        group = self._group
        counts = group.counts(len(share_of(width, rank, group.size)) for rank in range(group.size))
        return as_tensor(self._ops, group.gather(as_rows(self._ops, part).T, counts).T)


def _shard_name(module: str, group: Collective) -> str:
    return f"{module}[{group.rank + 1}/{group.size}]"


def _read_rows(tensor: StoredTensor, rows: range) -> NDArray[Any]:
    return tensor.read()[rows.start : rows.stop]
