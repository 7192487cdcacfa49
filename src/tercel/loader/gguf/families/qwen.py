"""Qwen2, Qwen3 and Qwen3-MoE. The file of a Qwen3-VL holds only its text model, which is one of those."""

from functools import partial

from tercel.loader.gguf.file import MAX_WIDTH, GgufFile
from tercel.loader.gguf.settings import expert_settings, usual_settings
from tercel.loader.gguf.translation import Translation
from tercel.models.settings import Settings


def _with_experts(file: GgufFile) -> Settings:
    settings = usual_settings(file, "Qwen3MoeForCausalLM") | expert_settings(file, "num_experts")
    return settings | {
        "moe_intermediate_size": file.size("expert_feed_forward_length", most=MAX_WIDTH),
        "norm_topk_prob": True,
    }


TRANSLATIONS = {
    "qwen2": Translation(partial(usual_settings, architecture="Qwen2ForCausalLM")),
    **dict.fromkeys(("qwen3", "qwen3vl"), Translation(partial(usual_settings, architecture="Qwen3ForCausalLM"))),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), Translation(_with_experts)),
}
