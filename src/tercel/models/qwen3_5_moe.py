"""Qwen3.5-MoE and 3.6-MoE: Qwen3.5 with experts in every layer, beside a shared expert that has a gate."""

from dataclasses import replace

from tercel.models import qwen3_5
from tercel.models.common import read_experts, read_mlp
from tercel.models.config import ModelConfig
from tercel.models.family import Family
from tercel.models.settings import Settings, only
from tercel.models.tensors import Tensors, respell

_DEFAULTS = {"num_key_value_heads": 2, "num_experts_per_tok": 8}


def parse(whole: Settings) -> ModelConfig:
    config = qwen3_5.read_settings(whole, _DEFAULTS)
    # Qwen3-Next's keys. transformers ignores them in this family, so other values would have no agreed meaning.
    only(config, "norm_topk_prob", True)
    only(config, "decoder_sparse_step", 1)
    only(config, "mlp_only_layers", [], None)
    experts = read_experts(config, read_mlp(config, "moe_intermediate_size"), "num_experts")
    shared = read_mlp(config, "shared_expert_intermediate_size")
    return qwen3_5.read_hybrid(config, replace(experts, shared=shared, shared_gate=True))


def map_tensors(tensors: Tensors, config: ModelConfig) -> Tensors:
    return respell(qwen3_5.map_tensors(tensors, config), {".shared_expert.": ".shared_experts."})


FAMILY = Family(
    {"Qwen3_5MoeForConditionalGeneration": "qwen3_5_moe", "Qwen3_5MoeForCausalLM": "qwen3_5_moe_text"},
    parse,
    map_tensors,
)
