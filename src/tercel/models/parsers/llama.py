"""Llama, and the families that differ from it in a few values: Mistral, Qwen, GraniteMoe and Mixtral."""

import math

from tercel.core.errors import LoadError
from tercel.layers.rotary import read_rotary
from tercel.models.config import ExpertConfig, ModelConfig, Multipliers
from tercel.models.settings import Settings, check_heads, count, number, size


def parse_llama(config: Settings, family: str) -> ModelConfig:
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise LoadError(f"the activation {config['hidden_act']!r} is not supported")
    hidden_size = size(config, "hidden_size")
    heads = size(config, "num_attention_heads")
    layers = size(config, "num_hidden_layers")
    head_dim = size(config, "head_dim", 128 if family == "qwen3" else hidden_size // heads)
    kv_heads = size(config, "num_key_value_heads", heads)
    check_heads(heads, kv_heads, head_dim)
    context_length = size(config, "max_position_embeddings", 2048)
    rope = {"rope_theta": 1e6} | config if family == "mixtral" else config
    rotary = read_rotary(rope, head_dim, context_length, partial=family == "glm4_moe")
    attention_bias = family in ("llama", "qwen3", "qwen3_moe", "granitemoe") and bool(config.get("attention_bias"))
    return ModelConfig(
        family=family,
        vocab_size=size(config, "vocab_size"),
        hidden_size=hidden_size,
        mlp_size=size(config, "intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=float(config.get("rms_norm_eps", 1e-5 if family == "mixtral" else 1e-6)),
        context_length=max(context_length, rotary.stretched_context),
        rotary=rotary,
        windows=_windows(config, family, layers),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
        head_norms=family in ("qwen3", "qwen3_moe"),
        tied_embeddings=bool(config.get("tie_word_embeddings", False)),
        experts=_experts(config, family, layers),
        multipliers=_multipliers(config, head_dim) if family == "granitemoe" else Multipliers(),
    )


def _experts(config: Settings, family: str, layers: int) -> ExpertConfig | None:
    if family not in ("granitemoe", "mixtral", "qwen3_moe"):
        return None
    total = size(config, "num_experts" if "num_experts" in config else "num_local_experts")
    active = size(config, "num_experts_per_tok")
    if active > total:
        raise LoadError(f"num_experts_per_tok is {active}, but there are only {total} experts")
    if family != "qwen3_moe":
        return ExpertConfig(total, active, size(config, "intermediate_size"), True, tuple(range(layers)))
    step = size(config, "decoder_sparse_step", 1)
    dense = config.get("mlp_only_layers") or []
    if not (isinstance(dense, list) and all(type(layer) is int for layer in dense)):
        raise LoadError(f"mlp_only_layers must be a list of integers, not {dense!r}")
    sparse = tuple(layer for layer in range(step - 1, layers, step) if layer not in dense)
    renormalise = bool(config.get("norm_topk_prob"))
    return ExpertConfig(total, active, size(config, "moe_intermediate_size"), renormalise, sparse) if sparse else None


def _multipliers(config: Settings, head_dim: int) -> Multipliers:
    return Multipliers(
        embedding=number(config, "embedding_multiplier", 1.0),
        residual=number(config, "residual_multiplier", 1.0),
        attention=number(config, "attention_multiplier", 1.0) * math.sqrt(head_dim),
        logits=1 / number(config, "logits_scaling", 1.0),
    )


def _windows(config: Settings, family: str, layers: int) -> tuple[int | None, ...]:
    slides = family in ("mistral", "mixtral") or (family.startswith("qwen") and config.get("use_sliding_window"))
    config = {"sliding_window": None if family == "mixtral" else 4096} | config
    if not slides or config["sliding_window"] is None:
        return (None,) * layers
    window = size(config, "sliding_window")
    if family in ("mixtral", "qwen3_moe"):
        return (window,) * layers
    if kinds := config.get("layer_types"):
        if len(kinds) != layers:
            raise LoadError(f"layer_types has {len(kinds)} entries for {layers} layers")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    first = 0 if family == "mistral" else count(config, "max_window_layers", 28)
    return tuple(window if layer >= first else None for layer in range(layers))
