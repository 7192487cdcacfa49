"""Reads what a model's generation_config.json says about choosing tokens."""

from pathlib import Path

from tercel.loader.hub import read_json

_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def read_generation_defaults(folder: Path) -> tuple[list[int], dict[str, float]]:
    """Read the end tokens, and the sampling values that the model's authors chose."""
    path = folder / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    ends: list[int] = []
    config = read_json(folder / "config.json")
    for source in (generation, config, config.get("text_config")):
        ids = source.get("eos_token_id") if isinstance(source, dict) else None
        ends += [token for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int)]
    defaults = {key: generation[key] for key in _SAMPLING_DEFAULTS if generation.get(key) is not None}
    if defaults.get("top_k") == 0:  # transformers' way to say "no limit"
        del defaults["top_k"]
    return ends, defaults
