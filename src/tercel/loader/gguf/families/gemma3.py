"""Gemma 3. The converter has already added 1 to its norms."""

from tercel.loader.gguf.file import MAX_TOKENS, GgufFile
from tercel.loader.gguf.settings import layer_types, usual_settings
from tercel.loader.gguf.tensors import renamed
from tercel.loader.gguf.translation import Translation
from tercel.models.common import FULL, SLIDING
from tercel.models.settings import Settings

NORMS = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_LAYERS_OF_27B = 62


def _settings(file: GgufFile) -> Settings:
    settings = usual_settings(file, "Gemma3ForCausalLM")
    layers = settings["num_hidden_layers"]
    window = file.count("attention.sliding_window", MAX_TOKENS)
    # A file does not store query_pre_attn_scalar. It equals head_dim in every release but the 27B.
    hidden_per_head = settings["hidden_size"] // settings["num_attention_heads"]
    return settings | {
        "query_pre_attn_scalar": hidden_per_head if layers == _LAYERS_OF_27B else settings["head_dim"],
        "sliding_window": window or settings["max_position_embeddings"],
        "layer_types": layer_types(file, layers, period=6) if window else [FULL] * layers,
        "rope_parameters": {FULL: settings["rope_parameters"], SLIDING: sliding_rope(file)},
        "final_logit_softcapping": logit_cap(file),
    }


def sliding_rope(file: GgufFile) -> Settings:
    return {"rope_type": "default", "rope_theta": file.number("rope.freq_base_swa", 1e4)}


def logit_cap(file: GgufFile) -> float | None:
    return file.number("final_logit_softcapping") if file.get("final_logit_softcapping") else None


TRANSLATIONS = {"gemma3": Translation(_settings, lambda infos, settings: renamed(infos, NORMS))}
