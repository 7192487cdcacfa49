"""DeepSeek-V3 and R1: latent attention, experts with sigmoid routing, and a NEXTN layer."""

import math
from collections.abc import Container
from dataclasses import replace

from tercel.core.errors import LoadError
from tercel.layers.base import MixerConfig
from tercel.layers.experts import ExpertsConfig, SigmoidRouting
from tercel.layers.latent_attention import LatentAttentionConfig
from tercel.layers.rotary import read_rotary, rope_settings, yarn_magnitude
from tercel.models.common import layer_indices, read_context_length, read_layer, read_mlp, read_model
from tercel.models.config import ModelConfig
from tercel.models.family import Family
from tercel.models.settings import Settings, check_heads, count, number, only, size

_DEFAULTS = {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3}


def parse(config: Settings) -> ModelConfig:
    config = _DEFAULTS | config
    return read_sparse_model(config, read_latent_attention(config))


def read_sparse_model(
    config: Settings, attention: MixerConfig, dense_layers: Container[int] | None = None
) -> ModelConfig:
    """Read a model with this attention, and with experts outside `dense_layers`. By default those are the first few."""
    dense = read_layer(config, attention, read_mlp(config))
    sparse = read_layer(config, attention, _experts(config))
    if dense_layers is None:
        dense_layers = range(count(config, "first_k_dense_replace"))
    layers = [dense if index in dense_layers else sparse for index in layer_indices(config)]
    return replace(read_model(config, layers), nextn_layer=sparse)


def read_latent_attention(config: Settings) -> LatentAttentionConfig:
    only(config, "index_topk", None)  # V3.2's sparse attention
    only(config, "num_key_value_heads", config["num_attention_heads"], None)
    latent_size = size(config, "kv_lora_rank")
    rotated = size(config, "qk_rope_head_dim")
    plain = size(config, "qk_nope_head_dim")
    check_heads(1, 1, rotated + latent_size)
    check_heads(1, 1, rotated)
    rope = rope_settings(config)
    score_scale = 1 / math.sqrt(plain + rotated)
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        score_scale *= yarn_magnitude(rope["factor"], rope["mscale_all_dim"]) ** 2
    return LatentAttentionConfig(
        hidden_size=size(config, "hidden_size"),
        heads=size(config, "num_attention_heads"),
        latent_size=latent_size,
        query_latent_size=count(config, "q_lora_rank", 1536),
        rotated_dim=rotated,
        plain_dim=plain,
        value_dim=size(config, "v_head_dim"),
        rotary=read_rotary(config, rotated, read_context_length(config)),
        interleaved=bool(config.get("rope_interleave", True)),
        score_scale=score_scale,
        bias=bool(config.get("attention_bias")),
    )


def _experts(config: Settings) -> ExpertsConfig:
    only(config, "scoring_func", "sigmoid")
    only(config, "topk_method", "noaux_tc")
    only(config, "moe_layer_freq", 1)
    total = size(config, "n_routed_experts")
    active = size(config, "num_experts_per_tok")
    groups = size(config, "n_group", 1)
    best_groups = size(config, "topk_group", 1)
    if total % groups or total < 2 * groups or best_groups > groups:
        raise LoadError(f"n_group must be at least topk_group, and cut the {total} experts into groups of 2 or more")
    reachable = total // groups * best_groups
    if active > reachable:
        raise LoadError(f"num_experts_per_tok is {active}, but topk_group groups have only {reachable} experts")
    expert = read_mlp(config, "moe_intermediate_size")
    shared = count(config, "n_shared_experts", 1)
    return ExpertsConfig(
        expert,
        total,
        active,
        renormalise=bool(config.get("norm_topk_prob", True)),
        sigmoid=SigmoidRouting(groups, best_groups, number(config, "routed_scaling_factor", 1.0)),
        shared=replace(expert, size=shared * expert.size) if shared else None,
    )


FAMILY = Family({"DeepseekV3ForCausalLM": "deepseek_v3"}, parse)
