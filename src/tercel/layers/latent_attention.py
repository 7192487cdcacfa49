"""Multi-head latent attention (MLA). The cache holds one compressed vector for each token, which all heads share.

The keys and values of the heads are never formed. A head's key matrix is applied to its query instead, and its value
matrix to the result (weight absorption). Prefill does the same, though forming the keys and values would be cheaper
there, so that it gives the same bits as decoding.
"""

from dataclasses import dataclass

import numpy as np

from tercel.backends.base import AttentionSpec, Batch, IndexList, Ints, Norm, Tensor
from tercel.cache.groups import CachePlace, CacheSpec
from tercel.layers.base import Operation, WeightCount
from tercel.layers.rotary import Rotary
from tercel.layers.weights import Weights

_NORM_EPS = 1e-6  # of the two inner norms, whatever the config says


@dataclass(frozen=True, slots=True)
class LatentAttentionConfig:
    hidden_size: int
    heads: int
    latent_size: int  # of the compressed keys and values
    query_latent_size: int  # 0 if queries are not compressed
    rotated_dim: int
    plain_dim: int  # the rest of a query head
    value_dim: int
    rotary: Rotary
    interleaved: bool  # neighbouring dimensions rotate together
    score_scale: float
    bias: bool

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(kv_heads=1, head_dim=self.rotated_dim + self.latent_size, latent=True)

    @property
    def kv_source(self) -> None:
        return None

    @property
    def operations(self) -> set[Operation]:
        return {Operation.LATENT_ATTENTION}

    @property
    def weight_count(self) -> WeightCount:
        compressing = self.hidden_size * (self.query_latent_size + self.cache.head_dim)
        query = (self.query_latent_size or self.hidden_size) * (self.plain_dim + self.rotated_dim)
        key_and_value = self.latent_size * (self.plain_dim + self.value_dim)
        output = self.hidden_size * self.value_dim
        return WeightCount(compressing + self.heads * (query + key_and_value + output))

    def build(self, weights: Weights, layer: str, place: CachePlace, after_norm: str | None) -> "LatentAttention":
        return LatentAttention(weights, self, f"{layer}.self_attn", place, after_norm)


class LatentAttention:
    def __init__(
        self, weights: Weights, config: LatentAttentionConfig, name: str, place: CachePlace, after_norm: str | None
    ) -> None:
        ops = weights.backend
        hidden = config.hidden_size
        self.backend = ops
        self.config = config

        head_order = _output_order(config, config.plain_dim)
        order = (np.arange(config.heads, dtype=np.int32)[:, None] * len(head_order) + head_order).ravel()
        self.query_down = None
        self.query_norm = None
        if config.query_latent_size:
            self.query_down = weights.matrix({f"{name}.q_a_proj": config.query_latent_size}, hidden, bias=config.bias)
            self.query_norm = weights.norm(f"{name}.q_a_layernorm", config.query_latent_size, _NORM_EPS)
            self.query = weights.matrix({f"{name}.q_b_proj": len(order)}, config.query_latent_size, rows=order)
        else:
            self.query = weights.matrix({f"{name}.q_proj": len(order)}, hidden, rows=order, after_norm=after_norm)

        order = _output_order(config, config.latent_size)
        self.down = weights.matrix({f"{name}.kv_a_proj_with_mqa": len(order)}, hidden, bias=config.bias, rows=order)
        self.latent_norm = weights.norm(f"{name}.kv_a_layernorm", config.latent_size, _NORM_EPS)
        shape = (config.heads * (config.plain_dim + config.value_dim), config.latent_size)
        heads = np.split(weights.floats(f"{name}.kv_b_proj.weight", shape), config.heads)
        self.keys = ops.make_group([ops.make_matrix([up[: config.plain_dim].T], weights.format) for up in heads])
        self.values = ops.make_group([ops.make_matrix([up[config.plain_dim :]], weights.format) for up in heads])
        self.attention = ops.make_attention(
            AttentionSpec(
                layer=place.layer,
                heads=config.heads,
                kv_heads=1,
                head_dim=config.cache.head_dim,
                frequencies=np.array(config.rotary.frequencies, np.float32),
                rotary_scale=config.rotary.scale,
                score_scale=config.score_scale,
            )
        )
        self.output = weights.matrix({f"{name}.o_proj": hidden}, config.heads * config.value_dim, bias=config.bias)

    def forward(
        self, x: Tensor, norm: Norm | None, residual: Tensor | None, batch: Batch, keep: IndexList | None
    ) -> Tensor:
        ops = self.backend
        attended = self._attend(x if norm is None else ops.norm(x, norm), batch)
        if keep is not None:
            attended = ops.take(attended, keep)
            residual = None if residual is None else ops.take(residual, keep)
        return ops.linear(attended, self.output, None, residual)

    def _attend(self, x: Tensor, batch: Batch) -> Tensor:
        ops = self.backend
        config = self.config
        latent = config.latent_size
        rotated = config.rotated_dim
        compressed, position_key = ops.split(ops.linear(x, self.down), (latent, rotated))
        query_input = x if self.query_down is None else ops.linear(x, self.query_down)
        queries = ops.linear(query_input, self.query, self.query_norm)

        # From here on a row is one head of one token, except in `attend`.
        heads = ops.arange(x.shape[0] * config.heads) % config.heads
        plain, position_query = ops.split(ops.reshape(queries, config.plain_dim + rotated), (config.plain_dim, rotated))
        queries = ops.concat([position_query, ops.grouped_linear(plain, self.keys, heads)], 1)
        row = [
            ops.reshape(queries, config.heads * (rotated + latent)),
            position_key,
            ops.norm(compressed, self.latent_norm),
        ]
        attended = ops.reshape(ops.attend(ops.concat(row, 1), self.attention, batch), rotated + latent)
        _, attended_latent = ops.split(attended, (rotated, latent))
        values = ops.grouped_linear(attended_latent, self.values, heads)
        return ops.reshape(values, config.heads * config.value_dim)


def _output_order(config: LatentAttentionConfig, unrotated: int) -> Ints:
    """Order the outputs of a head as backends rotate them: the first members of the pairs, then their partners.

    The head starts with `unrotated` outputs, which stay where they are.
    """
    rotated = np.arange(config.rotated_dim)
    if config.interleaved:
        rotated = np.concatenate([rotated[::2], rotated[1::2]])
    return np.concatenate([np.arange(unrotated), unrotated + rotated]).astype(np.int32)
