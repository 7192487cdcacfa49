"""DeepSeek-V3 and GLM-4.7-Flash, which are stored alike, and GLM-4 MoE, which has their experts."""

import numpy as np
from gguf import ExpertGatingFuncType

from tercel.backends.base import StoredArray
from tercel.loader.gguf.file import MAX_WIDTH, GgufFile
from tercel.loader.gguf.settings import expert_settings, model_settings, rope_settings, usual_settings
from tercel.loader.gguf.tensors import Infos, computed, misshapen, renamed
from tercel.loader.gguf.translation import Translation
from tercel.loader.tensor_names import owners, pop_tensor
from tercel.models.settings import Settings
from tercel.models.tensors import Tensors

_NAMES = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",  # newer files have the next two instead
    "attn_k_b": "self_attn.k_b_proj",
    "attn_v_b": "self_attn.v_b_proj",
}


def _experts(file: GgufFile) -> Settings:
    file.only("expert_gating_func", ExpertGatingFuncType.SIGMOID)
    if not file.has("exp_probs_b.bias"):  # expert_gating_func cannot tell: early GLM-4.7-Flash files lack it, like V2's
        raise file.error("its experts are not routed as DeepSeek-V3's are; DeepSeek-V2 is not supported")
    return expert_settings(file, "n_routed_experts") | {
        "intermediate_size": file.size("feed_forward_length", most=MAX_WIDTH),
        "moe_intermediate_size": file.size("expert_feed_forward_length", most=MAX_WIDTH),
        "first_k_dense_replace": file.count("leading_dense_block_count"),
        "n_shared_experts": file.count("expert_shared_count"),
        "n_group": file.count("expert_group_count") or 1,
        "topk_group": file.count("expert_group_used_count") or 1,
        "routed_scaling_factor": file.number("expert_weights_scale", 1),
        "norm_topk_prob": bool(file.get("expert_weights_norm")),
    }


def _glm(file: GgufFile) -> Settings:
    settings = usual_settings(file, "Glm4MoeForCausalLM") | _experts(file)
    return settings | {"use_qk_norm": file.has("attn_q_norm.weight")}


def _deepseek(file: GgufFile) -> Settings:
    file.only("attention.temperature_scale", 0)
    rope = rope_settings(file)
    if "mscale_all_dim" in rope:  # the file stores a tenth of this value, and in every release `mscale` equals it
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * rope["mscale_all_dim"], 6))
    rotated = file.size("rope.dimension_count")
    mla = "_mla" if file.get("attention.key_length_mla") else ""
    latent = {
        "q_lora_rank": file.count("attention.q_lora_rank"),
        "kv_lora_rank": file.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": file.size(f"attention.key_length{mla}") - rotated,
        "v_head_dim": file.size(f"attention.value_length{mla}"),
        "rope_parameters": rope,
    }
    return model_settings(file, "DeepseekV3ForCausalLM") | _experts(file) | latent


def _tensors(infos: Infos, settings: Settings) -> Tensors:
    """Join each head's key matrix, which is stored transposed, and its value matrix."""
    heads = settings["num_attention_heads"]
    latent = settings["kv_lora_rank"]
    plain = settings["qk_nope_head_dim"]
    value_dim = settings["v_head_dim"]
    shapes = {"k_b_proj": (heads, latent, plain), "v_b_proj": (heads, value_dim, latent)}
    tensors = renamed(infos, _NAMES)
    for attention in owners(tensors, ".k_b_proj.weight"):
        halves = {part: pop_tensor(tensors, f"{attention}.{part}.weight") for part in shapes}
        for part, half in halves.items():
            if half.shape != shapes[part]:
                raise misshapen(f"{attention}.{part}.weight", half.shape)
        shape = (heads * (plain + value_dim), latent)
        tensors[f"{attention}.kv_b_proj.weight"] = computed(shape, _join, *halves.values())
    return tensors


def _join(keys: StoredArray, values: StoredArray) -> StoredArray:
    return np.concatenate([keys.swapaxes(1, 2), values], axis=1)


TRANSLATIONS = {"deepseek2": Translation(_deepseek, _tensors), "glm4moe": Translation(_glm)}
