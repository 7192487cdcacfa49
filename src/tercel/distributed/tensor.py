"""Tensor parallelism: the ranks of an attention group each hold a share of every dense layer.

Every matrix is cut by its outputs, and the pieces of the result are gathered. That takes four exchanges a layer where
summing partial results would take two. But no sum changes its order, so float weights and quantised checkpoints give
the same bits as on a single rank. Tercel's own integer formats do not, because each share is quantised by itself.
"""

import re
from collections.abc import Mapping

from tercel.backends.base import Attention, Backend, Batch, Matrix, Norm, Tensor
from tercel.cache.groups import CacheSpec
from tercel.core.errors import LoadError
from tercel.distributed.collective import Collective, as_rows, as_tensor
from tercel.distributed.layout import share_of
from tercel.layers.base import Operation
from tercel.layers.sharding import Attend, Linear, Sharding
from tercel.loader.checkpoint import Checkpoint
from tercel.models.config import ModelConfig

_SUPPORTED = (
    Operation.ATTENTION,
    Operation.PARTIAL_ROTARY,
    Operation.SCORE_SCALE,
    Operation.SINKS,
    Operation.QUERY_SCALING,
    Operation.SWIGLU,
    Operation.CLAMPED_SWIGLU,
    Operation.EXPERT_BIAS,
    Operation.SOFTMAX_ROUTING,
    Operation.SIGMOID_ROUTING,
    Operation.SOFT_CAP,
)
# The matrices and sinks of `SelfAttention`, and the matrices of `MLP`.
_SHARDED = re.compile(r"model\.layers\.\d+\.(self_attn\.([qkvo]_proj|sinks)|mlp\.(gate|up|down)_proj)")


def shard_checkpoint(checkpoint: Checkpoint, config: ModelConfig, peers: Collective) -> Checkpoint:
    """Cut the dense layers down to this rank's share. The new names keep the ranks apart in the packed cache."""
    lacking = ", ".join(operation.value for operation in config.operations_beyond(_SUPPORTED))
    if lacking:
        raise LoadError(
            f"tensor parallelism is not supported for {config.architecture}, which needs {lacking}: "
            "set --attn-dp-size to --tp-size"
        )
    for group in config.cache_layout.groups:
        assert isinstance(group.spec, CacheSpec)  # no recurrent operation is supported
        kv_heads = group.spec.kv_heads
        if kv_heads % peers.size:
            raise LoadError(f"{peers.size} ranks in an attention group cannot share {kv_heads} KV heads evenly")
    tensors = {}
    whole_names = {}
    for name, tensor in checkpoint.tensors.items():
        module, _, kind = name.rpartition(".")
        if _SHARDED.fullmatch(module):
            rows = share_of(tensor.shape[0], peers.rank, peers.size)
            share_name = f"{_share_name(module, peers)}.{kind}"
            tensors[share_name] = tensor.rows(rows)
            whole_names[share_name] = name
        else:
            tensors[name] = tensor
    share = checkpoint.with_tensors(tensors)
    share.cut_from = (checkpoint, whole_names)
    return share


class TensorSharding(Sharding):
    """The sharding of layers whose checkpoint `shard_checkpoint` has cut."""

    def __init__(self, peers: Collective) -> None:
        self.ranks = peers.size
        self._peers = peers

    def share(self, outputs: Mapping[str, int]) -> Mapping[str, int]:
        return {_share_name(name, self._peers): len(self._own(size)) for name, size in outputs.items()}

    def linear(self, backend: Backend, width: int) -> Linear:
        own = self._own(width)

        def sharded_linear(x: Tensor, matrix: Matrix, norm: Norm | None, residual: Tensor | None) -> Tensor:
            if residual is not None:
                residual = as_tensor(backend, as_rows(backend, residual)[:, own.start : own.stop])
            return self._gather(backend, backend.linear(x, matrix, norm, residual), width)

        return sharded_linear

    def attend(self, backend: Backend, width: int) -> Attend:
        def sharded_attend(qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
            return self._gather(backend, backend.attend(qkv, attention, batch), width)

        return sharded_attend

    def _own(self, width: int) -> range:
        return share_of(width, self._peers.rank, self.ranks)

    def _gather(self, backend: Backend, part: Tensor, width: int) -> Tensor:
        """Join every rank's columns of a result."""
        counts = self._peers.counts(len(share_of(width, rank, self.ranks)) for rank in range(self.ranks))
        return as_tensor(backend, self._peers.gather(as_rows(backend, part).T, counts).T)


def _share_name(module: str, peers: Collective) -> str:
    return f"{module}[{peers.rank + 1}/{peers.size}]"
