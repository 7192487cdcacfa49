"""Gemma 4: a text model, or the text part of a multimodal one.

Sliding and full layers have heads of different shapes. Every branch of a layer is normalised on its way in and on its
way out. In the small models, the last layers read the KV of earlier ones, and each layer has an embedding of its own.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tercel.backends.base import Batch, IndexList, Norm, Tensor
from tercel.cache.groups import CachePlace, CacheSpec
from tercel.core.errors import LoadError
from tercel.layers.attention import AttentionConfig
from tercel.layers.base import Operation, WeightCount
from tercel.layers.experts import Experts, ExpertsConfig
from tercel.layers.mlp import MLPConfig
from tercel.layers.rotary import read_rotary
from tercel.layers.weights import Weights
from tercel.models.common import FULL, SLIDING, read_experts, read_logit_cap, read_norm_eps
from tercel.models.config import ModelConfig
from tercel.models.family import Family
from tercel.models.settings import Settings, check_heads, count, only, size
from tercel.models.tensors import Tensors, respell

_ROPE = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_UNIFIED_DEFAULTS = {"sliding_window": 1024, "max_position_embeddings": 262144, "hidden_size_per_layer_input": 0}
_EXPERTS = re.compile(r"(layers\.\d+)\.experts\.")


@dataclass(frozen=True, slots=True)
class GemmaLayerConfig:
    layer_type: str  # as in the config's `layer_types`
    attention: AttentionConfig
    mlp: MLPConfig
    experts: ExpertsConfig | None  # beside the MLP
    side_input_size: int  # of the layer's own embedding; 0 for none
    scalar: bool = True  # a learnt factor on the layer's output, which Gemma 3 lacks

    @property
    def cache(self) -> CacheSpec:
        return self.attention.cache

    @property
    def kv_source(self) -> int | None:
        return self.attention.kv_source

    @property
    def operations(self) -> set[Operation]:
        return self.attention.operations | self.mlp.operations | (self.experts.operations if self.experts else set())

    @property
    def weight_count(self) -> WeightCount:
        dense = self.attention.weight_count + self.mlp.weight_count
        return dense + self.experts.weight_count if self.experts else dense

    def build(self, weights: Weights, name: str, place: CachePlace) -> "GemmaLayer":
        return GemmaLayer(weights, self, name, place)


class GemmaLayer:
    def __init__(self, weights: Weights, config: GemmaLayerConfig, name: str, place: CachePlace) -> None:
        hidden = config.attention.hidden_size
        eps = config.attention.norm_eps
        side_size = config.side_input_size

        def norm(part: str) -> Norm:
            return weights.norm(f"{name}.{part}", hidden, eps)

        self.backend = weights.backend
        self.group = place.group
        self.attention = config.attention.build(weights, name, place, after_norm=f"{name}.input_layernorm")
        self.before_attention = norm("input_layernorm")
        self.after_attention = norm("post_attention_layernorm")
        self.before_mlp = norm("pre_feedforward_layernorm")
        self.after_mlp = norm("post_feedforward_layernorm")
        self.mlp = config.mlp.build(weights, f"{name}.mlp", after_norm=f"{name}.pre_feedforward_layernorm")
        self.experts = None
        if config.experts:
            self.experts = _RoutedBranch(weights, config.experts, name, eps)
            self.after_dense = norm("post_feedforward_layernorm_1")
        if side_size:
            self.side_gate = weights.matrix({f"{name}.per_layer_input_gate": side_size}, hidden)
            self.side_projection = weights.matrix({f"{name}.per_layer_projection": hidden}, side_size)
            self.after_side = norm("post_per_layer_input_norm")
        self.scalar = float(weights.floats(f"{name}.layer_scalar", (1,))[0]) if config.scalar else None

    def forward(self, x: Tensor, batches: Sequence[Batch], keep: IndexList | None, side_input: Tensor | None) -> Tensor:
        ops = self.backend
        attended = self.attention.forward(x, self.before_attention, None, batches[self.group], keep)
        if keep is not None:
            x = ops.take(x, keep)
            side_input = None if side_input is None else ops.take(side_input, keep)
        x = ops.add(x, ops.norm(attended, self.after_attention))
        y = self.mlp.forward(x, self.before_mlp, None)
        if self.experts:
            y = ops.add(ops.norm(y, self.after_dense), self.experts.forward(x))
        x = ops.add(x, ops.norm(y, self.after_mlp))
        if side_input is not None:
            gated = ops.geglu(ops.concat([ops.linear(x, self.side_gate), side_input], 1))
            x = ops.add(x, ops.norm(ops.linear(gated, self.side_projection), self.after_side))
        return x if self.scalar is None else ops.scale(x, self.scalar)


class _RoutedBranch:
    """A layer's experts, with the norms and scales that Gemma puts around them and around their router."""

    def __init__(self, weights: Weights, config: ExpertsConfig, layer: str, eps: float) -> None:
        hidden = config.expert.hidden_size
        self.backend = weights.backend
        self.active = config.active
        scale = weights.floats(f"{layer}.router.scale", (hidden,)).astype(np.float32)
        self.router_norm = self.backend.make_norm(scale * np.float32(hidden**-0.5), eps)
        self.router = weights.router(f"{layer}.mlp", config.total, hidden)
        scales = weights.floats(f"{layer}.router.per_expert_scale", (config.total,))
        self.scales = self.backend.make_array(scales.astype(np.float32))
        self.before = weights.norm(f"{layer}.pre_feedforward_layernorm_2", hidden, eps)
        self.after = weights.norm(f"{layer}.post_feedforward_layernorm_2", hidden, eps)
        self.experts = Experts(weights, config, f"{layer}.mlp")

    def forward(self, x: Tensor) -> Tensor:
        ops = self.backend
        choices, shares = ops.route(ops.linear(x, self.router, self.router_norm), self.active, True)
        shares = ops.from_array(ops.as_array(shares) * self.scales[choices])
        results = self.experts.forward(ops.norm(x, self.before), choices)
        zeros = ops.scale(x, 0.0)  # made by the backend, since a GPU's graph cannot upload them
        return ops.norm(ops.mix(results, shares, zeros), self.after)


@dataclass(frozen=True, slots=True)
class _LayerEmbeddingsConfig:
    vocab_size: int
    hidden_size: int
    layers: int
    size: int  # for each layer
    norm_eps: float

    def build(self, weights: Weights) -> "_LayerEmbeddings":
        return _LayerEmbeddings(weights, self)


class _LayerEmbeddings:
    """Gives each layer an embedding of its own, mixed with a projection of the common one."""

    def __init__(self, weights: Weights, config: _LayerEmbeddingsConfig) -> None:
        width = config.layers * config.size
        self.backend = weights.backend
        self.config = config
        self.embedding = weights.matrix({"model.embed_tokens_per_layer": config.vocab_size}, width)
        self.projection = weights.matrix({"model.per_layer_model_projection": width}, config.hidden_size)
        self.norm = weights.norm("model.per_layer_projection_norm", config.size, config.norm_eps)

    def forward(self, tokens: IndexList, embedded: Tensor) -> list[Tensor]:
        ops = self.backend
        config = self.config
        projected = ops.scale(ops.linear(embedded, self.projection), 1 / math.sqrt(config.hidden_size))
        normed = ops.reshape(ops.norm(ops.reshape(projected, config.size), self.norm), config.layers * config.size)
        own = ops.scale(ops.embed(self.embedding, tokens), math.sqrt(config.size))
        return ops.split(ops.scale(ops.add(normed, own), math.sqrt(0.5)), [config.size] * config.layers)


def parse(whole: Settings) -> ModelConfig:
    config = text_settings(whole)
    layers = _share_kv(read_layers(config), count(config, "num_kv_shared_layers"))
    hidden_size = size(config, "hidden_size")
    vocab_size = size(config, "vocab_size")
    norm_eps = layers[0].attention.norm_eps
    side_size = layers[0].side_input_size
    side_inputs = None
    if side_size:
        only({"vocab_size_per_layer_input": 262144} | config, "vocab_size_per_layer_input", vocab_size)
        side_inputs = _LayerEmbeddingsConfig(vocab_size, hidden_size, len(layers), side_size, norm_eps)
    return ModelConfig(
        architecture=whole["architectures"][0],
        model_type=whole["model_type"],
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        context_length=_context_length(config),
        norm_eps=norm_eps,
        tied_embeddings=bool(config["tie_word_embeddings"]),
        layers=tuple(layers),
        embedding_scale=math.sqrt(hidden_size),
        logit_cap=read_logit_cap(config),
        side_inputs=side_inputs,
    )


def text_settings(whole: Settings) -> Settings:
    """The settings of a config's text model."""
    config: Settings = whole.get("text_config") or whole
    if "unified" in str(config.get("model_type", whole["model_type"])):
        config = _UNIFIED_DEFAULTS | config
    return config | {"tie_word_embeddings": whole.get("tie_word_embeddings", config.get("tie_word_embeddings", True))}


def read_layers(config: Settings) -> list[GemmaLayerConfig]:
    """Read the layers, as if each had KV of its own."""
    only(config, "hidden_activation", "gelu_pytorch_tanh")
    only(config, "use_bidirectional_attention", None, "vision")  # "vision" affects only image tokens
    types = _layer_types(config)
    attention = {layer_type: _attention(config, layer_type, types) for layer_type in dict.fromkeys(types)}
    mlp = MLPConfig(size(config, "hidden_size"), size(config, "intermediate_size"), gelu=True)
    wide_mlp = replace(mlp, size=2 * mlp.size) if config.get("use_double_wide_mlp") else mlp
    first_wide = len(types) - count(config, "num_kv_shared_layers")
    experts = None
    if config.get("enable_moe_block"):
        expert = replace(mlp, size=size(config, "moe_intermediate_size"))
        experts = read_experts(config, expert, total_key="num_experts", active_key="top_k_experts")
    side_size = count(config, "hidden_size_per_layer_input", 256)
    return [
        GemmaLayerConfig(layer_type, attention[layer_type], mlp if index < first_wide else wide_mlp, experts, side_size)
        for index, layer_type in enumerate(types)
    ]


def _share_kv(layers: list[GemmaLayerConfig], readers: int) -> list[GemmaLayerConfig]:
    """Make each of the last `readers` layers read the KV of the last writer of its type."""
    if readers == len(layers):
        raise LoadError("num_kv_shared_layers leaves no layer that writes KV")
    shared = layers[: max(len(layers) - readers, 0)]
    last_writer = {layer.layer_type: index for index, layer in enumerate(shared)}
    for layer in layers[len(shared) :]:
        if layer.layer_type not in last_writer:
            raise LoadError("num_kv_shared_layers leaves a type of layer with no KV to read")
        shared.append(replace(layer, attention=replace(layer.attention, kv_source=last_writer[layer.layer_type])))
    return shared


def _layer_types(config: Settings) -> list[str]:
    layers = size(config, "num_hidden_layers")
    types = config.get("layer_types") or [SLIDING if (index + 1) % 6 else FULL for index in range(layers)]
    if len(types) != layers or not set(types) <= {SLIDING, FULL}:
        raise LoadError(f"layer_types must name {SLIDING} or {FULL} for each of the {layers} layers")
    return [*types[:-1], FULL]  # the last layer is full, whatever the config says


def _attention(config: Settings, layer_type: str, types: list[str]) -> AttentionConfig:
    keys_as_values = layer_type == FULL and bool(config.get("attention_k_eq_v"))
    if config.get("per_layer_config") is not None:
        config = config | _overrides(config["per_layer_config"], layer_type, types)
    elif layer_type == FULL:  # the older spelling, which the published models have
        config = config | {"head_dim": size(config, "global_head_dim", 512)}
        if keys_as_values and config.get("num_global_key_value_heads"):
            config["num_key_value_heads"] = config["num_global_key_value_heads"]
    heads = size(config, "num_attention_heads")
    kv_heads = size(config, "num_key_value_heads")
    head_dim = size(config, "head_dim", 256)
    check_heads(heads, kv_heads, head_dim)
    rope = {"rope_parameters": (config.get("rope_parameters") or _ROPE)[layer_type]}
    bias = bool(config.get("attention_bias"))
    return AttentionConfig(
        hidden_size=size(config, "hidden_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rotary=read_rotary(rope, head_dim, _context_length(config)),
        norm_eps=read_norm_eps(config),
        window=size(config, "sliding_window", 512) if layer_type == SLIDING else None,
        qkv_bias=bias,
        output_bias=bias,
        head_norms=True,
        value_norm=True,
        score_scale=1.0,
        keys_as_values=keys_as_values,
    )


def _overrides(by_layer: Settings, layer_type: str, types: list[str]) -> Settings:
    """The settings that `per_layer_config` gives to the layers of this type."""
    numbered = {int(index): overrides for index, overrides in by_layer.items()}
    first, *others = (dict(numbered.get(index, {})) for index, other in enumerate(types) if other == layer_type)
    unknown = first.keys() - {"head_dim", "num_key_value_heads"}
    if unknown:
        raise LoadError(f"{min(unknown)} in per_layer_config is not supported")
    if any(other != first for other in others):
        raise LoadError(f"per_layer_config must be the same for every {layer_type} layer")
    return first


def _context_length(config: Settings) -> int:
    return size(config, "max_position_embeddings", 131072)


def map_tensors(tensors: Tensors, config: ModelConfig) -> Tensors:
    """Move the experts and their routers under `mlp`."""
    tensors = respell(tensors, {".router.proj.": ".mlp.gate."})
    return {_EXPERTS.sub(r"\1.mlp.experts.", name): tensor for name, tensor in tensors.items()}


FAMILY = Family(
    {
        "Gemma4ForCausalLM": "gemma4_text",
        "Gemma4ForConditionalGeneration": "gemma4",
        "Gemma4UnifiedForCausalLM": "gemma4_unified_text",
        "Gemma4UnifiedForConditionalGeneration": "gemma4_unified",
    },
    parse,
    map_tensors,
)
