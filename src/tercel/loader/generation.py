"""Reads what a model's generation_config.json says about choosing tokens."""

import logging
import math
from pathlib import Path
from typing import Any

from tercel.core.errors import LoadError
from tercel.loader.folders import read_json

_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_FILE = "generation_config.json"
# Other settings with which transformers forbids or favours tokens.
_NOT_APPLIED = ("begin_suppress_tokens", "bad_words_ids", "sequence_bias", "no_repeat_ngram_size")


def read_generation_defaults(folder: Path) -> tuple[list[int], dict[str, float]]:
    """Read the end tokens, and the sampling values that the model's authors chose."""
    generation = _read(folder)
    ends: list[Any] = []
    config = read_json(folder / "config.json")
    for source in (generation, config, config.get("text_config")):
        ids = source.get("eos_token_id") if isinstance(source, dict) else None
        ends += [token for token in (ids if isinstance(ids, list) else [ids]) if token is not None]
    defaults = {key: generation[key] for key in _SAMPLING_DEFAULTS if generation.get(key) is not None}
    if defaults.get("top_k") == 0:  # transformers' way to say "no limit"
        del defaults["top_k"]
    # A default of the wrong type would make every chat request fail.
    wrong = [key for key, value in defaults.items() if type(value) not in (int, float) or not math.isfinite(value)]
    wrong += [f"eos_token_id {token!r:.40}" for token in ends if type(token) is not int]
    if wrong:
        logging.getLogger("tercel").warning("Ignoring values of the wrong type in %s: %s", folder, ", ".join(wrong))
    ends = [token for token in ends if type(token) is int]
    return ends, {key: value for key, value in defaults.items() if key not in wrong}


def read_suppressed_tokens(folder: Path, vocab_size: int) -> list[int]:
    """Read the tokens that are never to be sampled, such as Gemma 4's for images and sound."""
    generation = _read(folder)
    if ignored := [key for key in _NOT_APPLIED if generation.get(key)]:
        logging.getLogger("tercel").warning("These settings of %s are not applied: %s", _FILE, ", ".join(ignored))
    tokens = generation.get("suppress_tokens") or []
    if not isinstance(tokens, list) or not all(type(token) is int for token in tokens):
        raise LoadError(f"suppress_tokens in {folder / _FILE} must be a list of token ids")
    return sorted({token for token in tokens if 0 <= token < vocab_size})


def _read(folder: Path) -> dict[str, Any]:
    return read_json(folder / _FILE) if (folder / _FILE).exists() else {}
