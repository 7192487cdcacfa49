"""DeepSeek-V3, and GLM-4 MoE, which has its experts but ordinary attention."""

import math
from dataclasses import replace

from tercel.core.errors import LoadError
from tercel.layers.rotary import rope_settings, yarn_magnitude
from tercel.models.config import ExpertConfig, LatentConfig, ModelConfig, SigmoidRouting
from tercel.models.parsers.llama import parse_llama
from tercel.models.settings import Settings, check_heads, count, number, only, size


def parse_deepseek(config: Settings, family: str) -> ModelConfig:
    only(config, "index_topk", None)  # V3.2's sparse attention
    only(config, "num_key_value_heads", config["num_attention_heads"], None)
    config = {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3} | config
    rank = size(config, "kv_lora_rank")
    rotated = size(config, "qk_rope_head_dim")
    plain = size(config, "qk_nope_head_dim")
    check_heads(1, 1, rotated + rank)
    model = parse_llama(config | {"head_dim": rotated}, family)
    rope = rope_settings(config)
    score_scale = 1 / math.sqrt(plain + rotated)
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        score_scale *= yarn_magnitude(rope["factor"], rope["mscale_all_dim"]) ** 2
    bias = bool(config.get("attention_bias"))
    return replace(
        model,
        kv_heads=1,
        head_dim=rotated + rank,
        qkv_bias=bias,
        output_bias=bias,
        experts=_experts(config, model.layers),
        latent=LatentConfig(
            rank=rank,
            query_rank=count(config, "q_lora_rank", 1536),
            rotated_dim=rotated,
            plain_dim=plain,
            value_dim=size(config, "v_head_dim"),
            interleaved=bool(config.get("rope_interleave", True)),
            score_scale=score_scale,
        ),
    )


def parse_glm(config: Settings, family: str) -> ModelConfig:
    config = {"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "first_k_dense_replace": 1} | config
    model = parse_llama(config, family)
    return replace(
        model,
        qkv_bias=bool(config.get("attention_bias")),
        head_norms=bool(config.get("use_qk_norm")),
        experts=_experts(config, model.layers),
    )


def _experts(config: Settings, layers: int) -> ExpertConfig:
    only(config, "scoring_func", "sigmoid")
    only(config, "topk_method", "noaux_tc")
    only(config, "moe_layer_freq", 1)
    total = size(config, "n_routed_experts")
    active = size(config, "num_experts_per_tok")
    groups = size(config, "n_group", 1)
    best_groups = size(config, "topk_group", 1)
    if total % groups or total < 2 * groups or best_groups > groups:
        raise LoadError(f"n_group must be at least topk_group, and cut the {total} experts into groups of 2 or more")
    if active > (reachable := total // groups * best_groups):
        raise LoadError(f"num_experts_per_tok is {active}, but topk_group groups have only {reachable} experts")
    expert_size = size(config, "moe_intermediate_size")
    return ExpertConfig(
        total,
        active,
        expert_size,
        renormalise=bool(config.get("norm_topk_prob", True)),
        layers=tuple(range(count(config, "first_k_dense_replace"), layers)),
        shared_size=expert_size * count(config, "n_shared_experts", 1),
        sigmoid=SigmoidRouting(groups, best_groups, number(config, "routed_scaling_factor", 1.0)),
    )
