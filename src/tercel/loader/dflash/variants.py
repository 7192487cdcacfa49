"""Recognises a block drafter by its config.json, and refuses the variants that Tercel does not implement."""

import re
from pathlib import Path

from tercel.core.algorithms import ALGORITHMS, Algorithm
from tercel.core.errors import LoadError
from tercel.loader.config import naming
from tercel.loader.folders import read_json
from tercel.models.registry import architecture_name
from tercel.models.settings import Settings, only

_ARCHITECTURES = {
    "DFlashDraftModel": "DFLASH",
    "DFlashSpeculator": "DFLASH",
    "DFlash2DraftModel": "DFLASH",
    "DSparkDraftModel": "DSPARK",
    "DSparkSpeculator": "DSPARK",
    "Qwen3DSparkModel": "DSPARK",
}
_ANY_BLOCK_DRAFTER = re.compile("dflash|dspark|domino|lilicorr|MuseGlimmerAssistant", re.IGNORECASE)
_NESTED = ("transformer_layer_config", "dflash_config", "dspark_config")  # later ones overrule
# Keys that change what a model computes, each with the values that are supported.
_PLAIN: dict[str, tuple[object, ...]] = {
    "attention_mode": ("gqa", "mha"),
    "attention_sink_bias": (False,),
    "attention_value_scale": (1,),
    "has_own_lm_head": (False,),
    "is_neox_style": (True,),
    "kv_lora_rank": (0,),
    "markov_head_type": ("vanilla", "gated"),
    "projector_type": ("dflash", "dspark"),
    "pure_draft_prefix_len": (0,),
    "rope_is_neox_style": (True,),
    "speculators_model_type": ("dflash", "dflash2", "dspark"),
    "target_kv_position_mode": (None,),
}


def block_algorithm(folder: Path) -> Algorithm | None:
    """The algorithm of a block drafter, or None for any other model. A variant that cannot run raises."""
    if not folder.is_dir():
        return None
    path = folder / "config.json"
    config = read_json(path)
    name = architecture_name(config)
    if "dflash_config" not in config and not _ANY_BLOCK_DRAFTER.search(name):
        return None
    with naming(path):
        if name not in _ARCHITECTURES:
            raise LoadError(f"the block drafter {name} is not supported; these are: {', '.join(_ARCHITECTURES)}")
        settings = flat_settings(config)
        for key, plain in _PLAIN.items():
            only(settings, key, *plain)
        if (folder / "mask_embedding.pt").exists():
            raise LoadError("a mask that is embedded by mask_embedding.pt is not supported")
    return ALGORITHMS["DSPARK" if settings.get("projector_type") == "dspark" else _ARCHITECTURES[name]]


def flat_settings(config: Settings) -> Settings:
    """Bring the keys of every layout to one level, and leave out those that are null."""
    parts = [config, *(config.get(key) or {} for key in _NESTED)]
    if not all(isinstance(part, dict) for part in parts):
        raise LoadError(f"these must be objects: {', '.join(_NESTED)}")
    return {key: value for part in parts for key, value in part.items() if value is not None}
