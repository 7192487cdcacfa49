"""Gemma 4's decoder layer. Every branch is normalised on its way in and on its way out."""

import numpy as np

from tercel.backends.base import AttentionSpec, Batch, IndexList, Indices, Norm, Tensor
from tercel.cache.groups import CachePlace
from tercel.layers.weights import Weights
from tercel.models.config import ExpertConfig, GemmaConfig, ModelConfig


class GemmaLayer:
    """`place` is the part of the cache that it writes, or only reads.

    A `frozen` layer belongs to an assistant, whose rows see only what the target has committed.
    """

    def __init__(
        self, weights: Weights, config: ModelConfig, index: int, place: CachePlace, frozen: bool = False
    ) -> None:
        assert config.gemma
        self.backend = weights.backend
        self.kind = config.gemma.kinds[index]
        gemma = config.gemma
        name = f"model.layers.{index}"
        hidden = config.hidden_size

        def norm(part: str) -> Norm:
            return weights.norm(f"{name}.{part}", hidden, config.norm_eps)

        self.group = place.group
        self.attention = _Attention(weights, config, gemma, index, place.layer, frozen)
        self.before_attention = norm("input_layernorm")
        self.after_attention = norm("post_attention_layernorm")
        self.before_mlp = norm("pre_feedforward_layernorm")
        self.after_mlp = norm("post_feedforward_layernorm")
        size = config.mlp_size * (2 if gemma.double_wide and index >= gemma.writers else 1)
        self.gate_up = weights.matrix({f"{name}.mlp.gate_proj": size, f"{name}.mlp.up_proj": size}, hidden)
        self.down = weights.matrix({f"{name}.mlp.down_proj": hidden}, size)
        self.experts = None
        if config.experts:
            self.experts = _Experts(weights, config, config.experts, name)
            self.after_dense = norm("post_feedforward_layernorm_1")
        if gemma.per_layer_size:
            self.input_gate = weights.matrix({f"{name}.per_layer_input_gate": gemma.per_layer_size}, hidden)
            self.input_projection = weights.matrix({f"{name}.per_layer_projection": hidden}, gemma.per_layer_size)
            self.after_input = norm("post_per_layer_input_norm")
        self.scalar = float(weights.floats(f"{name}.layer_scalar", (1,))[0])

    def __call__(
        self, x: Tensor, batch: Batch, own_input: Tensor | None = None, keep: IndexList | None = None
    ) -> Tensor:
        """`own_input` is this layer's embedding of the tokens. Only the rows in `keep` go on after attention."""
        ops = self.backend
        attended = self.attention(x, self.before_attention, batch)
        if keep is not None:
            x = ops.take(x, keep)
            attended = ops.take(attended, keep)
            own_input = None if own_input is None else ops.take(own_input, keep)
        x = ops.add(x, ops.norm(ops.linear(attended, self.attention.output), self.after_attention))
        y = ops.linear(ops.geglu(ops.linear(x, self.gate_up, self.before_mlp)), self.down)
        if self.experts:
            y = ops.add(ops.norm(y, self.after_dense), self.experts(x))
        x = ops.add(x, ops.norm(y, self.after_mlp))
        if own_input is not None:
            gated = ops.geglu(ops.concat([ops.linear(x, self.input_gate), own_input], 1))
            x = ops.add(x, ops.norm(ops.linear(gated, self.input_projection), self.after_input))
        return ops.scale(x, self.scalar)


class _Attention:
    def __init__(
        self,
        weights: Weights,
        config: ModelConfig,
        gemma: GemmaConfig,
        index: int,
        stored_layer: int,
        frozen: bool,
    ) -> None:
        self.backend = ops = weights.backend
        name = f"model.layers.{index}.self_attn"
        kind = gemma.kinds[index]
        writes = index < gemma.writers
        dim = kind.head_dim
        eps = config.norm_eps
        queries = config.heads * dim
        keys = kind.kv_heads * dim
        outputs = {f"{name}.q_proj": queries}
        if writes:
            outputs |= {f"{name}.{part}_proj": keys for part in ("k" if kind.keys_as_values else "kv")}
        else:  # the published checkpoints still have these
            weights.skip(f"{name}.k_proj.", f"{name}.v_proj.", f"{name}.k_norm.")
        self.without_values = (queries, keys) if writes and kind.keys_as_values else None
        self.qkv = weights.matrix(outputs, config.hidden_size, bias=config.qkv_bias)
        self.output = weights.matrix({f"{name}.o_proj": config.hidden_size}, queries, bias=config.output_bias)
        self.attention = ops.make_attention(
            AttentionSpec(
                layer=stored_layer,
                heads=config.heads,
                kv_heads=kind.kv_heads,
                head_dim=dim,
                frequencies=np.array(kind.rotary.frequencies, np.float32),
                rotary_scale=kind.rotary.scale,
                # An assistant's window reaches that far back from the last committed token, as in transformers.
                window=kind.window and kind.window + frozen,
                query_norm=weights.norm(f"{name}.q_norm", dim, eps),
                key_norm=weights.norm(f"{name}.k_norm", dim, eps) if writes else None,
                value_norm=ops.make_norm(np.ones(dim, np.float32), eps),
                score_scale=1.0,
                writes=writes,
                prefix_only=frozen,
            )
        )

    def __call__(self, x: Tensor, norm: Norm, batch: Batch) -> Tensor:
        ops = self.backend
        qkv = ops.linear(x, self.qkv, norm)
        if self.without_values:
            qkv = ops.concat([qkv, ops.split(qkv, self.without_values)[1]], 1)
        return ops.attend(qkv, self.attention, batch)


class _Experts:
    """They run beside the dense MLP."""

    def __init__(self, weights: Weights, config: ModelConfig, experts: ExpertConfig, name: str) -> None:
        self.backend = weights.backend
        self.dispatcher = weights.dispatcher
        self.config = experts
        ops = weights.backend
        hidden = config.hidden_size
        eps = config.norm_eps
        scale = weights.floats(f"{name}.router.scale", (hidden,)).astype(np.float32)
        self.router_norm = ops.make_norm(scale * np.float32(hidden**-0.5), eps)
        self.router = weights.router(name, experts.total, hidden)
        self.scales = weights.floats(f"{name}.router.per_expert_scale", (experts.total,)).astype(np.float32)
        self.before = weights.norm(f"{name}.pre_feedforward_layernorm_2", hidden, eps)
        self.after = weights.norm(f"{name}.post_feedforward_layernorm_2", hidden, eps)
        matrices = weights.experts(name, experts.total, hidden, experts.size, gated=False)
        self.gate_up, self.down = (ops.make_group(group) for group in zip(*matrices, strict=True))

    def __call__(self, x: Tensor) -> Tensor:
        ops = self.backend
        choices, shares = ops.route(ops.linear(x, self.router, self.router_norm), self.config.active, True)
        shares = ops.from_numpy(ops.to_numpy(shares) * self.scales[np.asarray(choices)])
        results = self.dispatcher.run(ops.norm(x, self.before), choices, self.config.total, self._compute)
        return ops.norm(ops.mix(results, shares, ops.from_numpy(np.zeros(tuple(x.shape), np.float32))), self.after)

    def _compute(self, x: Tensor, rows: Indices, experts: Indices) -> Tensor:
        ops = self.backend
        return ops.grouped_linear(ops.geglu(ops.grouped_linear(x, self.gate_up, experts, rows)), self.down, experts)
