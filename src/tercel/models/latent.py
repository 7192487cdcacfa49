"""DeepSeek's latent attention. The cache holds one compressed vector for each token, which all heads share.

The keys and values of the heads are never formed. A head's key matrix is applied to its query instead, and its value
matrix to the result. Prefill takes the same route as decoding, though another would be cheaper, to get the same bits.
"""

import numpy as np

from tercel.backends.base import AttentionSpec, Batch, Ints, Norm, Tensor
from tercel.layers.weights import Weights
from tercel.models.config import LatentConfig, ModelConfig

_NORM_EPS = 1e-6  # of the two inner norms, whatever the config says


class LatentAttention:
    def __init__(self, weights: Weights, config: ModelConfig, latent: LatentConfig, name: str, index: int) -> None:
        self.backend = ops = weights.backend
        self.latent = latent
        self.heads = config.heads
        hidden = config.hidden_size
        bias = config.qkv_bias
        order = _output_order(latent, latent.plain_dim)
        order = (np.arange(config.heads, dtype=np.int32)[:, None] * len(order) + order).ravel()
        self.query_down = self.query_norm = None
        if latent.query_rank:
            self.query_down = weights.matrix({f"{name}.q_a_proj": latent.query_rank}, hidden, bias=bias)
            self.query_norm = weights.norm(f"{name}.q_a_layernorm", latent.query_rank, _NORM_EPS)
        query = f"{name}.q_b_proj" if latent.query_rank else f"{name}.q_proj"
        self.query = weights.matrix({query: len(order)}, latent.query_rank or hidden, rows=order)

        order = _output_order(latent, latent.rank)
        self.down = weights.matrix({f"{name}.kv_a_proj_with_mqa": len(order)}, hidden, bias=bias, rows=order)
        self.latent_norm = weights.norm(f"{name}.kv_a_layernorm", latent.rank, _NORM_EPS)
        shape = (config.heads * (latent.plain_dim + latent.value_dim), latent.rank)
        heads = np.split(weights.floats(f"{name}.kv_b_proj.weight", shape), config.heads)
        self.keys = ops.make_group([ops.make_matrix([up[: latent.plain_dim].T], weights.format) for up in heads])
        self.values = ops.make_group([ops.make_matrix([up[latent.plain_dim :]], weights.format) for up in heads])
        self.attention = ops.make_attention(
            AttentionSpec(
                layer=index,
                heads=config.heads,
                kv_heads=1,
                head_dim=config.head_dim,
                frequencies=np.array(config.rotary.frequencies, np.float32),
                rotary_scale=config.rotary.scale,
                score_scale=latent.score_scale,
            )
        )

    def __call__(self, x: Tensor, norm: Norm | None, batch: Batch) -> Tensor:
        ops = self.backend
        latent = self.latent
        rank = latent.rank
        rotated = latent.rotated_dim
        x = x if norm is None else ops.norm(x, norm)
        compressed, position_key = ops.split(ops.linear(x, self.down), (rank, rotated))
        queries = ops.linear(
            x if self.query_down is None else ops.linear(x, self.query_down), self.query, self.query_norm
        )

        # From here on a row is one head of one token, except in `attend`.
        heads = np.tile(np.arange(self.heads, dtype=np.int32), x.shape[0])
        plain, position_query = ops.split(ops.reshape(queries, latent.plain_dim + rotated), (latent.plain_dim, rotated))
        queries = ops.concat([position_query, ops.grouped_linear(plain, self.keys, heads)], 1)
        row = [
            ops.reshape(queries, self.heads * (rotated + rank)),
            position_key,
            ops.norm(compressed, self.latent_norm),
        ]
        attended = ops.reshape(ops.attend(ops.concat(row, 1), self.attention, batch), rotated + rank)
        values = ops.grouped_linear(ops.split(attended, (rotated, rank))[1], self.values, heads)
        return ops.reshape(values, self.heads * latent.value_dim)


def _output_order(latent: LatentConfig, before: int) -> Ints:
    """Outputs that end in the rotated ones, in the order that backends rotate: first members, then their partners."""
    rotated = np.arange(latent.rotated_dim)
    if latent.interleaved:
        rotated = np.concatenate([rotated[::2], rotated[1::2]])
    return np.concatenate([np.arange(before), before + rotated]).astype(np.int32)
