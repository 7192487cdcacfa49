"""The decoder layer that every family but Gemma shares."""

import math
from collections.abc import Sequence

import numpy as np

from tercel.backends.base import AttentionSpec, Batch, IndexList, Norm, Tensor
from tercel.layers.weights import Weights
from tercel.models.config import ModelConfig
from tercel.models.experts import ExpertMLP
from tercel.models.latent import LatentAttention


class DenseMLP:
    def __init__(self, weights: Weights, config: ModelConfig, mlp: str, size: int) -> None:
        self.backend = weights.backend
        hidden = config.hidden_size
        bias = config.mlp_bias
        self.gate_up = weights.matrix({f"{mlp}.gate_proj": size, f"{mlp}.up_proj": size}, hidden, bias=bias, gated=True)
        self.down = weights.matrix({f"{mlp}.down_proj": hidden}, size, bias=bias)

    def __call__(self, residual: Tensor, norm: Norm) -> Tensor:
        ops = self.backend
        return ops.linear(ops.linear(residual, self.gate_up, norm), self.down, None, residual)


class DecoderLayer:
    """Attention and a gated MLP. The caller says what attention reads, which is where draft heads differ."""

    def __init__(self, weights: Weights, config: ModelConfig, name: str, index: int, inputs: int | None = None) -> None:
        self.backend = weights.backend
        attention = f"{name}.self_attn"
        hidden = config.hidden_size
        self.group, index_in_group = config.cache_layout.places[index]
        self.latent = None
        if config.latent:
            self.latent = LatentAttention(weights, config, config.latent, attention, index_in_group)
        else:
            self._load_attention(weights, config, attention, index, inputs or hidden)
        attended = config.heads * (config.latent.value_dim if config.latent else config.head_dim)
        self.output = weights.matrix({f"{attention}.o_proj": hidden}, attended, bias=config.output_bias)
        self.mlp_norm = weights.norm(f"{name}.post_attention_layernorm", hidden, config.norm_eps)
        self.mlp = _load_mlp(weights, config, name, index)

    def _load_attention(self, weights: Weights, config: ModelConfig, attention: str, index: int, inputs: int) -> None:
        queries = config.heads * config.head_dim
        keys = config.kv_heads * config.head_dim

        def head_norm(part: str) -> Norm | None:
            return weights.norm(f"{attention}.{part}", config.head_dim, config.norm_eps) if config.head_norms else None

        self.qkv = weights.matrix(
            {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys},
            inputs,
            bias=config.qkv_bias,
        )
        self.attention = self.backend.make_attention(
            AttentionSpec(
                layer=config.cache_layout.places[index].layer,
                heads=config.heads,
                kv_heads=config.kv_heads,
                head_dim=config.head_dim,
                frequencies=np.array(config.rotary.frequencies, np.float32),
                # The rotation scales both queries and keys, and so their product by the square.
                rotary_scale=config.rotary.scale * math.sqrt(config.multipliers.attention),
                window=config.windows[index],
                query_norm=head_norm("q_norm"),
                key_norm=head_norm("k_norm"),
            )
        )

    def __call__(
        self,
        x: Tensor,
        norm: Norm | None,
        residual: Tensor,
        batches: Sequence[Batch],
        keep: IndexList | None = None,
    ) -> Tensor:
        """Every row writes its KV, but only the rows in `keep` go on, which spares a last layer most of a prefill."""
        ops = self.backend
        batch = batches[self.group]
        if self.latent:
            attended = self.latent(x, norm, batch)
        else:
            attended = ops.attend(ops.linear(x, self.qkv, norm), self.attention, batch)
        if keep is not None:
            attended = ops.take(attended, keep)
            residual = ops.take(residual, keep)
        return self.mlp(ops.linear(attended, self.output, None, residual), self.mlp_norm)


def _load_mlp(weights: Weights, config: ModelConfig, name: str, index: int) -> DenseMLP | ExpertMLP:
    experts = config.experts
    if not (experts and index in experts.layers):
        return DenseMLP(weights, config, f"{name}.mlp", config.mlp_size)
    shared = (
        DenseMLP(weights, config, f"{name}.mlp.shared_experts", experts.shared_size) if experts.shared_size else None
    )
    return ExpertMLP(weights, experts, name, config.hidden_size, shared)


class PagedDecoder:
    """A stack of decoder layers."""

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self.backend = weights.backend
        self.config = config
        self.vocab_size = config.vocab_size
        self.cache_layout = config.cache_layout
        self.active_share = config.active_share
