"""The attention of a block drafter: a block's rows see the context, and usually each other in both directions.

The kernels' mask is causal, so this layer stores the block's KV first, and then reads it as part of a prefix.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tercel.backends.base import AttentionSpec, Batch, Floats, Tensor
from tercel.cache.groups import CacheSpec
from tercel.layers.attention import AttentionConfig
from tercel.layers.rotary import Rotary
from tercel.layers.weights import Weights


class BlockBatches(NamedTuple):
    """Two views of the same rows in one cache group."""

    inside: Batch  # at their own positions
    after: Batch  # one block later, so that their prefix holds the whole block


@dataclass(frozen=True, slots=True)
class BlockAttentionConfig:
    attention: AttentionConfig
    causal: bool  # if not, all rows see the same keys: the whole block, and `window` positions before it

    @property
    def cache(self) -> CacheSpec:
        spec = self.attention.cache
        return replace(spec, window=spec.window + 1) if spec.window and not self.causal else spec


class BlockAttention:
    def __init__(self, weights: Weights, block: BlockAttentionConfig, name: str, layer: int, block_size: int) -> None:
        backend = weights.backend
        config = block.attention
        hidden = config.hidden_size
        dim = config.head_dim
        self.backend = backend
        self.head_dim = dim
        self.width = config.heads * dim
        self.key_width = config.kv_heads * dim
        self.query = weights.matrix({f"{name}.q_proj": self.width}, hidden, bias=config.qkv_bias)
        key_value = {f"{name}.k_proj": self.key_width, f"{name}.v_proj": self.key_width}
        self.key_value = weights.matrix(key_value, hidden, bias=config.qkv_bias)
        self.output = weights.matrix({f"{name}.o_proj": hidden}, self.width, bias=config.output_bias)
        self.query_norm = weights.norm(f"{name}.q_norm", dim, config.norm_eps)
        key_norm = weights.norm(f"{name}.k_norm", dim, config.norm_eps)

        frequencies = np.array(config.rotary.frequencies, np.float32)
        spec = AttentionSpec(layer, config.heads, config.kv_heads, dim, frequencies, config.rotary.scale)
        # The backend stores KV only as a part of `attend`. Few query heads and a window of 1 make the rest of it cheap.
        self.storing = backend.make_attention(replace(spec, heads=config.kv_heads, window=1, key_norm=key_norm))
        self.rewind = None
        if block.causal:
            spec = replace(spec, window=config.window, query_norm=self.query_norm)
        else:
            spec = replace(spec, window=config.window and config.window + block_size, prefix_only=True)
            self.rewind = backend.make_matrix([_rotation(config.rotary, -block_size)], "f32")
        self.reading = backend.make_attention(replace(spec, writes=False))

    def store(self, x: Tensor, batch: Batch) -> None:
        """Write the rows' keys and values."""
        ops = self.backend
        key_value = ops.linear(x, self.key_value)
        stand_in_queries, _ = ops.split(key_value, [self.key_width] * 2)
        ops.attend(ops.concat([stand_in_queries, key_value], 1), self.storing, batch)

    def forward(self, x: Tensor, batches: BlockBatches) -> Tensor:
        """Attend, with rows that form whole blocks."""
        ops = self.backend
        self.store(x, batches.inside)
        queries = ops.linear(x, self.query)
        if self.rewind is None:
            attended = ops.attend(queries, self.reading, batches.inside)
        else:  # `batches.after` puts each query one block too late, so `rewind` first rotates it back by a block
            heads = ops.linear(ops.reshape(queries, self.head_dim), self.rewind, self.query_norm)
            attended = ops.attend(ops.reshape(heads, self.width), self.reading, batches.after)
        return ops.linear(attended, self.output)


def _rotation(rotary: Rotary, positions: int) -> Floats:
    """The matrix that applies the rotary embedding of this many positions to a whole head."""
    angles = positions * np.array(rotary.frequencies)
    cos = np.diag(np.cos(angles))
    sin = np.diag(np.sin(angles))
    return np.block([[cos, -sin], [sin, cos]]).astype(np.float32)
