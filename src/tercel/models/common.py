"""Readers of the config keys that most families spell alike.

A family with other defaults passes `defaults | config`, and changes the rest with `dataclasses.replace`.
"""

from collections.abc import Container, Iterable
from dataclasses import replace

from tercel.core.errors import LoadError
from tercel.layers.attention import AttentionConfig
from tercel.layers.base import FeedForwardConfig, LayerConfig, MixerConfig
from tercel.layers.decoder import DecoderLayerConfig
from tercel.layers.experts import ExpertsConfig
from tercel.layers.mlp import MLPConfig
from tercel.layers.rotary import SERVED_CONTEXT, read_rotary, stretched_context
from tercel.models.config import ModelConfig
from tercel.models.settings import Settings, check_heads, number, size

# The entries of `layer_types`.
SLIDING = "sliding_attention"
FULL = "full_attention"
# The keys of a multimodal config that also count for its text model, and overrule those in `text_config`.
_OUTER_KEYS = ("architectures", "model_type", "tie_word_embeddings", SERVED_CONTEXT)


def read_text_config(whole: Settings, defaults: Settings) -> Settings:
    """The settings of a text model, which a multimodal config keeps in `text_config`, over the family's defaults."""
    text = whole.get("text_config") or whole
    if not isinstance(text, dict):
        raise LoadError(f"text_config must be an object, not {text!r}")
    outer = {key: whole[key] for key in _OUTER_KEYS if key in whole}
    return defaults | text | outer


def with_default_rope(config: Settings, rope: Settings) -> Settings:
    """Give a config its family's RoPE scaling, unless it has rotary settings in either spelling."""
    return config if config.get("rope_parameters") or config.get("rope_scaling") else config | {"rope_parameters": rope}


def read_model(config: Settings, layers: Iterable[LayerConfig]) -> ModelConfig:
    """Read the settings outside the layers, and return the model that has these layers."""
    return ModelConfig(
        architecture=config["architectures"][0],
        model_type=config["model_type"],
        vocab_size=size(config, "vocab_size"),
        hidden_size=size(config, "hidden_size"),
        context_length=stretched_context(config, read_context_length(config)),
        norm_eps=read_norm_eps(config),
        tied_embeddings=bool(config.get("tie_word_embeddings", False)),
        layers=tuple(layers),
    )


def read_sparse_mlps(config: Settings, dense: MLPConfig) -> list[FeedForwardConfig]:
    """Read each layer's MLP: a mixture of experts, or else `dense`."""
    layers = layer_indices(config)
    step = size(config, "decoder_sparse_step", 1)
    always_dense = config.get("mlp_only_layers") or []
    if not (isinstance(always_dense, list) and all(type(index) is int for index in always_dense)):
        raise LoadError(f"mlp_only_layers must be a list of integers, not {always_dense!r}")
    sparse = set(layers[step - 1 :: step]) - set(always_dense)
    if not sparse:
        return [dense for _ in layers]
    experts = read_experts(config, read_mlp(config, "moe_intermediate_size"))
    experts = replace(experts, renormalise=bool(config.get("norm_topk_prob")))
    return [experts if index in sparse else dense for index in layers]


def read_layer(config: Settings, mixer: MixerConfig, mlp: FeedForwardConfig) -> DecoderLayerConfig:
    """Join a mixer and an MLP into the usual decoder layer."""
    return DecoderLayerConfig(size(config, "hidden_size"), read_norm_eps(config), mixer, mlp)


def read_attention(
    config: Settings, *, bias: bool = False, default_head_dim: int | None = None, partial_rotary: bool = False
) -> AttentionConfig:
    """Read full attention. `bias` is for all four projections, and `partial_rotary` is as in `read_rotary`."""
    hidden_size = size(config, "hidden_size")
    heads = size(config, "num_attention_heads")
    head_dim = size(config, "head_dim", default_head_dim or hidden_size // heads)
    kv_heads = size(config, "num_key_value_heads", heads)
    check_heads(heads, kv_heads, head_dim)
    return AttentionConfig(
        hidden_size=hidden_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rotary=read_rotary(config, head_dim, read_context_length(config), partial_rotary),
        norm_eps=read_norm_eps(config),
        qkv_bias=bias,
        output_bias=bias,
    )


def read_mlp(config: Settings, size_key: str = "intermediate_size", *, bias: bool = False) -> MLPConfig:
    """Read a SwiGLU MLP."""
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise LoadError(f"the activation {config['hidden_act']!r} is not supported")
    return MLPConfig(size(config, "hidden_size"), size(config, size_key), bias)


def read_experts(
    config: Settings, expert: MLPConfig, total_key: str | None = None, active_key: str = "num_experts_per_tok"
) -> ExpertsConfig:
    """Read a mixture of experts that are each like `expert`. Their shares are a softmax over the chosen ones."""
    total_key = total_key or ("num_experts" if "num_experts" in config else "num_local_experts")
    total = size(config, total_key)
    active = size(config, active_key)
    if active > total:
        raise LoadError(f"{active_key} is {active}, but there are only {total} experts")
    return ExpertsConfig(expert, total, active)


def read_window(config: Settings) -> int | None:
    """Read the size of the sliding window, if there is one."""
    return None if config.get("sliding_window") is None else size(config, "sliding_window")


def read_windows(config: Settings, sliding: Container[int]) -> list[int | None]:
    """Read each layer's window. `sliding` has the layers that slide if the config has no `layer_types`."""
    layers = layer_indices(config)
    window = read_window(config)
    types = config.get("layer_types")
    if window and types:
        if len(types) != len(layers):
            raise LoadError(f"layer_types has {len(types)} entries for {len(layers)} layers")
        unknown = [kind for kind in types if kind not in (SLIDING, FULL)]
        if unknown:
            raise LoadError(f"{unknown[0]!r} in layer_types is not supported")
        sliding = [index for index in layers if types[index] == SLIDING]
    return [window if index in sliding else None for index in layers]


def read_logit_cap(config: Settings) -> float | None:
    """Read the soft cap on the logits, if there is one."""
    return None if config.get("final_logit_softcapping") is None else number(config, "final_logit_softcapping", 1.0)


def layer_indices(config: Settings) -> range:
    return range(size(config, "num_hidden_layers"))


def read_context_length(config: Settings) -> int:
    return size(config, "max_position_embeddings", 2048)


def read_norm_eps(config: Settings) -> float:
    return number(config, "rms_norm_eps", 1e-6)
