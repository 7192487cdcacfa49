"""Gemma 4: a text model, the text part of a multimodal one, or the layers of an assistant."""

import math

from tercel.core.errors import LoadError
from tercel.layers.rotary import read_rotary
from tercel.models.config import AttentionKind, ExpertConfig, GemmaConfig, ModelConfig, Multipliers
from tercel.models.settings import Settings, check_heads, count, number, only, size

_SLIDING = "sliding_attention"
_FULL = "full_attention"
_ROPE = {
    _SLIDING: {"rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def parse_gemma(whole: Settings, family: str) -> ModelConfig:
    config = whole.get("text_config") or whole
    if "unified" in str(config.get("model_type", family)):
        config = {"sliding_window": 1024, "max_position_embeddings": 262144, "hidden_size_per_layer_input": 0} | config
    only(config, "hidden_activation", "gelu_pytorch_tanh")
    only(config, "use_bidirectional_attention", None, "vision")  # among the tokens of an image, which never come
    hidden_size = size(config, "hidden_size")
    layers = size(config, "num_hidden_layers")
    vocab_size = size(config, "vocab_size")
    per_layer_size = count(config, "hidden_size_per_layer_input", 256)
    if per_layer_size:
        only({"vocab_size_per_layer_input": 262144} | config, "vocab_size_per_layer_input", vocab_size)
    context_length = size(config, "max_position_embeddings", 131072)
    types = _layer_types(config, layers)
    kinds = {name: _kind(config, name, types, context_length) for name in dict.fromkeys(types)}
    writers = layers - count(config, "num_kv_shared_layers")
    if writers < 0 or (writers and set(types[:writers]) != set(types)):
        raise LoadError("num_kv_shared_layers leaves a type of layer with no KV to read")
    bias = bool(config.get("attention_bias"))
    capped = config.get("final_logit_softcapping") is not None
    first = kinds[types[0]]
    return ModelConfig(
        family=family,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        mlp_size=size(config, "intermediate_size"),
        layers=layers,
        heads=size(config, "num_attention_heads"),
        kv_heads=first.kv_heads,
        head_dim=first.head_dim,
        norm_eps=number(config, "rms_norm_eps", 1e-6),
        context_length=context_length,
        rotary=first.rotary,
        windows=tuple(kinds[name].window for name in types),
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=False,
        head_norms=True,
        tied_embeddings=bool(whole.get("tie_word_embeddings", config.get("tie_word_embeddings", True))),
        experts=_experts(config, layers) if config.get("enable_moe_block") else None,
        multipliers=Multipliers(embedding=math.sqrt(hidden_size)),
        gemma=GemmaConfig(
            kinds=tuple(kinds[name] for name in types),
            writers=writers,
            double_wide=bool(config.get("use_double_wide_mlp")),
            per_layer_size=per_layer_size,
            soft_cap=number(config, "final_logit_softcapping", 1.0) if capped else None,
        ),
    )


def _layer_types(config: Settings, layers: int) -> list[str]:
    types = config.get("layer_types") or [_SLIDING if (index + 1) % 6 else _FULL for index in range(layers)]
    if len(types) != layers or not set(types) <= {_SLIDING, _FULL}:
        raise LoadError(f"layer_types must name {_SLIDING} or {_FULL} for each of the {layers} layers")
    return [*types[:-1], _FULL]  # whatever it says


def _kind(config: Settings, name: str, types: list[str], context_length: int) -> AttentionKind:
    keys_as_values = name == _FULL and bool(config.get("attention_k_eq_v"))
    if config.get("per_layer_config") is not None:
        config = config | _overrides(config["per_layer_config"], name, types)
    elif name == _FULL:  # the older spelling, which the published models have
        config = config | {"head_dim": size(config, "global_head_dim", 512)}
        if keys_as_values and config.get("num_global_key_value_heads"):
            config["num_key_value_heads"] = config["num_global_key_value_heads"]
    kv_heads = size(config, "num_key_value_heads")
    head_dim = size(config, "head_dim", 256)
    check_heads(size(config, "num_attention_heads"), kv_heads, head_dim)
    rotary = read_rotary({"rope_parameters": (config.get("rope_parameters") or _ROPE)[name]}, head_dim, context_length)
    window = size(config, "sliding_window", 512) if name == _SLIDING else None
    return AttentionKind(name, kv_heads, head_dim, rotary, window, keys_as_values)


def _overrides(by_layer: Settings, name: str, types: list[str]) -> Settings:
    numbered = {int(index): overrides for index, overrides in by_layer.items()}
    first, *others = (dict(numbered.get(index, {})) for index, other in enumerate(types) if other == name)
    if unknown := first.keys() - {"head_dim", "num_key_value_heads"}:
        raise LoadError(f"{min(unknown)} in per_layer_config is not supported")
    if any(other != first for other in others):
        raise LoadError(f"per_layer_config must be the same for every {name} layer")
    return first


def _experts(config: Settings, layers: int) -> ExpertConfig:
    total = size(config, "num_experts")
    active = size(config, "top_k_experts")
    if active > total:
        raise LoadError(f"top_k_experts is {active}, but there are only {total} experts")
    expert_size = size(config, "moe_intermediate_size")
    return ExpertConfig(total, active, expert_size, True, tuple(range(layers)), size(config, "intermediate_size"))
