"""Grouped-query attention, with its projections."""

from dataclasses import dataclass

import numpy as np

from tercel.backends.base import AttentionSpec, Batch, IndexList, Norm, Tensor
from tercel.cache.groups import CachePlace, CacheSpec
from tercel.layers.base import Operation, WeightCount
from tercel.layers.rotary import Rotary
from tercel.layers.weights import Weights


@dataclass(frozen=True, slots=True)
class AttentionConfig:
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary
    norm_eps: float
    window: int | None = None  # a row sees this many positions, its own included
    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: bool = False  # on each head's query and key
    value_norm: bool = False  # on each head's value, with no weights
    score_scale: float | None = None  # by default 1 / sqrt(head_dim)
    keys_as_values: bool = False  # one projection gives both
    kv_source: int | None = None  # the layer whose KV it reads, if it has none of its own
    prefix_only: bool = False  # as in `AttentionSpec`
    input_size: int | None = None  # by default `hidden_size`
    output_gate: bool = False  # the heads' results are multiplied by the sigmoid of a further projection
    sinks: bool = False  # each head has a learnt logit, which takes a share of its softmax
    query_scaling: tuple[float, int] | None = None  # as in `AttentionSpec`

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(self.kv_heads, self.head_dim, self.window)

    @property
    def operations(self) -> set[Operation]:
        uses = {
            Operation.ATTENTION: True,
            Operation.PARTIAL_ROTARY: 2 * len(self.rotary.frequencies) < self.head_dim,
            Operation.SCORE_SCALE: self.score_scale is not None,
            Operation.VALUE_NORM: self.value_norm,
            Operation.KEYS_AS_VALUES: self.keys_as_values,
            Operation.SHARED_KV: self.kv_source is not None,
            Operation.OUTPUT_GATE: self.output_gate,
            Operation.SINKS: self.sinks,
            Operation.QUERY_SCALING: self.query_scaling is not None,
        }
        return {operation for operation, used in uses.items() if used}

    @property
    def weight_count(self) -> WeightCount:
        return WeightCount(self.hidden_size * (sum(self.projections.values()) + self.heads * self.head_dim))

    @property
    def projections(self) -> dict[str, int]:
        """The matrices that read the input, each with its number of outputs."""
        outputs = {"q_proj": self.heads * self.head_dim}
        if self.kv_source is None:
            outputs["k_proj"] = self.kv_heads * self.head_dim
            if not self.keys_as_values:
                outputs["v_proj"] = outputs["k_proj"]
        if self.output_gate:
            outputs["gate_proj"] = outputs["q_proj"]
        return outputs

    def build(self, weights: Weights, layer: str, place: CachePlace, after_norm: str | None) -> "SelfAttention":
        return SelfAttention(weights, self, f"{layer}.self_attn", place, after_norm)


class SelfAttention:
    def __init__(
        self, weights: Weights, config: AttentionConfig, name: str, place: CachePlace, after_norm: str | None
    ) -> None:
        backend = weights.backend
        sharding = weights.sharding
        hidden = config.hidden_size
        width = config.heads * config.head_dim
        writes = config.kv_source is None
        self.backend = backend
        self.qkv = weights.matrix(
            sharding.share({f"{name}.{part}": size for part, size in config.projections.items()}),
            config.input_size or hidden,
            bias=config.qkv_bias,
            after_norm=after_norm,
        )
        self.qkv_gate_widths = (sum(config.projections.values()) - width, width) if config.output_gate else None
        self.query_key_widths = (width, config.projections["k_proj"]) if writes and config.keys_as_values else None
        self.attention = backend.make_attention(_attention_spec(weights, config, name, place))
        self.output = weights.matrix(sharding.share({f"{name}.o_proj": hidden}), width, bias=config.output_bias)
        self.attend = sharding.attend(backend, width)
        self.project_output = sharding.linear(backend, hidden)
        if not writes:  # published checkpoints still have these tensors
            weights.skip(f"{name}.k_proj.", f"{name}.v_proj.", f"{name}.k_norm.")

    def forward(
        self, x: Tensor, norm: Norm | None, residual: Tensor | None, batch: Batch, keep: IndexList | None
    ) -> Tensor:
        ops = self.backend
        qkv = ops.linear(x, self.qkv, norm)
        gates = None
        if self.qkv_gate_widths:
            qkv, gates = ops.split(qkv, self.qkv_gate_widths)
        if self.query_key_widths:
            _, keys = ops.split(qkv, self.query_key_widths)
            qkv = ops.concat([qkv, keys], 1)
        attended = self.attend(qkv, self.attention, batch)
        if gates is not None:
            attended = ops.sigmoid_gate(attended, gates)
        if keep is not None:
            attended = ops.take(attended, keep)
            residual = None if residual is None else ops.take(residual, keep)
        return self.project_output(attended, self.output, None, residual)


def _attention_spec(weights: Weights, config: AttentionConfig, name: str, place: CachePlace) -> AttentionSpec:
    """Load the norms and sinks, and describe this rank's heads to the backend."""
    dim = config.head_dim
    eps = config.norm_eps
    writes = config.kv_source is None
    sinks = None
    if config.sinks:
        ((share, heads),) = weights.sharding.share({f"{name}.sinks": config.heads}).items()
        sinks = weights.floats(f"{share}.weight", (heads,)).astype(np.float32)
    return AttentionSpec(
        layer=place.layer,
        heads=config.heads // weights.sharding.ranks,
        kv_heads=config.kv_heads // weights.sharding.ranks,
        head_dim=dim,
        frequencies=np.array(config.rotary.frequencies, np.float32),
        rotary_scale=config.rotary.scale,
        window=config.window,
        query_norm=weights.norm(f"{name}.q_norm", dim, eps) if config.head_norms else None,
        key_norm=weights.norm(f"{name}.k_norm", dim, eps) if config.head_norms and writes else None,
        value_norm=weights.backend.make_norm(np.ones(dim, np.float32), eps) if config.value_norm else None,
        score_scale=config.score_scale,
        writes=writes,
        prefix_only=config.prefix_only,
        sinks=sinks,
        query_scaling=config.query_scaling,
    )
