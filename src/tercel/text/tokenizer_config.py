"""Reads a model's tokenizer_config.json, and the older special_tokens_map.json."""

import json
from pathlib import Path
from typing import Any

from tercel.core.errors import LoadError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise LoadError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    config = read_object(folder / "tokenizer_config.json")
    legacy = read_object(folder / "special_tokens_map.json")
    # The legacy file wins only over an old config, which is one without `added_tokens_decoder`.
    return legacy | config if "added_tokens_decoder" in config else config | legacy


def named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Return `bos_token`, `eos_token` and their like. Each is saved as text, or as an object with `content`."""
    values = {name: value.get("content") if isinstance(value, dict) else value for name, value in config.items()}
    return {name: value for name, value in values.items() if name.endswith("_token") and isinstance(value, str)}


def read_object(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except ValueError as error:
        raise LoadError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise LoadError(f"{path} must hold a JSON object")
    return value
