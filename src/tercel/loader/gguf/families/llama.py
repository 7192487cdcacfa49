"""Llama, Mistral, Mixtral, Ministral 3 and SmolLM3. The converter reorders their queries and keys."""

from tercel.loader.gguf.file import GgufFile
from tercel.loader.gguf.settings import expert_settings, trained_context, usual_settings
from tercel.loader.gguf.tensors import Infos, renamed, reordered, swapped
from tercel.loader.gguf.translation import Translation
from tercel.models.settings import Settings
from tercel.models.tensors import Tensors


def _llama(file: GgufFile) -> Settings:
    """Mistral and Mixtral are stored as Llama, without their sliding windows."""
    if file.count("expert_count"):
        return usual_settings(file, "MixtralForCausalLM") | expert_settings(file, "num_local_experts")
    return usual_settings(file, "LlamaForCausalLM")


def _mistral3(file: GgufFile) -> Settings:
    if not file.get("attention.temperature_scale"):
        return _llama(file)
    settings = usual_settings(file, "Ministral3ForCausalLM")
    settings["rope_parameters"] |= {
        "llama_4_scaling_beta": file.number("attention.temperature_scale"),
        "original_max_position_embeddings": trained_context(file),
    }
    return settings


def _smollm3(file: GgufFile) -> Settings:
    settings = usual_settings(file, "SmolLM3ForCausalLM")
    key = "attention.rope_pattern"
    if file.get(key) is not None:
        settings["no_rope_layers"] = file.for_each_layer(key, settings["num_hidden_layers"], least=0, most=1)
    return settings


def unpermuted(infos: Infos, settings: Settings) -> Tensors:
    """Rename the tensors, and undo the converter's permutation of the query and key rows.

    In the file, the two dimensions that RoPE rotates together are neighbours. Layers expect them half a head apart.
    """
    tensors = renamed(infos)
    for projection, heads in (("q_proj", "num_attention_heads"), ("k_proj", "num_key_value_heads")):
        order = swapped((settings[heads], settings["head_dim"] // 2, 2), 1, 2)
        tensors = reordered(tensors, order, f".{projection}.weight", f".{projection}.bias")
    return tensors


TRANSLATIONS = {
    "llama": Translation(_llama, unpermuted),
    "mistral3": Translation(_mistral3, unpermuted),
    "smollm3": Translation(_smollm3, unpermuted),
}
