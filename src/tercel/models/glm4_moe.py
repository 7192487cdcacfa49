"""GLM-4 MoE: DeepSeek-V3's experts and NEXTN layer, with ordinary attention that rotates half of each head."""

from dataclasses import replace

from tercel.models.common import read_attention
from tercel.models.config import ModelConfig
from tercel.models.deepseek_v3 import read_sparse_model
from tercel.models.family import Family
from tercel.models.settings import Settings

_DEFAULTS = {"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "first_k_dense_replace": 1}


def parse(config: Settings) -> ModelConfig:
    config = _DEFAULTS | config
    attention = replace(
        read_attention(config, partial_rotary=True),
        qkv_bias=bool(config.get("attention_bias")),
        head_norms=bool(config.get("use_qk_norm")),
    )
    return read_sparse_model(config, attention)


FAMILY = Family({"Glm4MoeForCausalLM": "glm4_moe"}, parse)
