"""Granite and Granite MoE, which are stored as Llama is."""

from tercel.loader.gguf.families.llama import unpermuted
from tercel.loader.gguf.file import GgufFile
from tercel.loader.gguf.settings import expert_settings, usual_settings
from tercel.loader.gguf.translation import Translation
from tercel.models.settings import Settings


def _settings(file: GgufFile) -> Settings:
    file.only("rope.scaling.finetuned", True)  # llama.cpp's switch for a Granite without RoPE
    if file.count("expert_count"):
        settings = usual_settings(file, "GraniteMoeForCausalLM") | expert_settings(file, "num_local_experts")
    else:
        settings = usual_settings(file, "GraniteForCausalLM")
    return settings | {
        "attention_multiplier": file.number("attention.scale", settings["head_dim"] ** -0.5),
        "embedding_multiplier": file.number("embedding_scale", 1),
        "residual_multiplier": file.number("residual_scale", 1),
        "logits_scaling": file.number("logit_scale"),
    }


TRANSLATIONS = dict.fromkeys(("granite", "granitemoe"), Translation(_settings, unpermuted))
