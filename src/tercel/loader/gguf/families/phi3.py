"""Phi-3, Phi-3.5 and Phi-4. LongRoPE's factors are tensors, and `ffn_up` holds the gate too."""

from tercel.loader.gguf.file import MAX_TOKENS, GgufFile
from tercel.loader.gguf.settings import trained_context, usual_settings
from tercel.loader.gguf.tensors import Infos, cut, renamed
from tercel.loader.gguf.translation import Translation
from tercel.models.settings import Settings
from tercel.models.tensors import Tensors

_SHORT = "rope_factors_short.weight"
_LONG = "rope_factors_long.weight"


def _settings(file: GgufFile) -> Settings:
    settings = usual_settings(file, "Phi3ForCausalLM", _longrope(file) if _LONG in file.tensors else None)
    return settings | {
        "original_max_position_embeddings": trained_context(file),
        "sliding_window": file.count("attention.sliding_window", MAX_TOKENS) or None,
    }


def _longrope(file: GgufFile) -> Settings:
    return {
        "rope_type": "longrope",
        "rope_theta": file.number("rope.freq_base", 1e4),
        "short_factor": file.factors(_SHORT),
        "long_factor": file.factors(_LONG),
        "attention_factor": file.number("rope.scaling.attn_factor", 1),
    }


def _tensors(infos: Infos, settings: Settings) -> Tensors:
    infos = cut(infos, "ffn_up", lambda layer, rows: {"ffn_gate": rows // 2, "ffn_up": rows // 2})
    return renamed(infos, {_SHORT: None, _LONG: None} if _LONG in infos else None)


TRANSLATIONS = {"phi3": Translation(_settings, _tensors)}
