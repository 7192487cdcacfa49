"""Published drafts for well-known models. docs/speculation.md has the source of each row."""

import re
from pathlib import PurePath
from typing import NamedTuple

from tercel.core.algorithms import ALGORITHMS, Algorithm


class KnownDraft(NamedTuple):
    model: str  # the target's name, without its owner
    name: str  # on the hub
    algorithm: Algorithm


def _drafts(algorithm: str, names: dict[str, str]) -> list[KnownDraft]:
    return [KnownDraft(model, name, ALGORITHMS[algorithm]) for model, name in names.items()]


KNOWN_DRAFTS = [
    *_drafts("STANDALONE", {"SmolLM2-1.7B-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct"}),
    *_drafts(
        "FROZEN_KV_MTP",
        {
            "gemma-4-E4B-it": "google/gemma-4-E4B-it-assistant",
            "gemma-4-12B-it": "google/gemma-4-12B-it-assistant",
            "gemma-4-31B-it": "google/gemma-4-31B-it-assistant",
        },
    ),
    *_drafts(
        "EAGLE3",
        {
            "Llama-3.1-8B-Instruct": "RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3",
            "Llama-3.3-70B-Instruct": "RedHatAI/Llama-3.3-70B-Instruct-speculator.eagle3",
            "Qwen3-8B": "RedHatAI/Qwen3-8B-speculator.eagle3",
            "Qwen3-14B": "RedHatAI/Qwen3-14B-speculator.eagle3",
            "Qwen3-32B": "RedHatAI/Qwen3-32B-speculator.eagle3",
            "gpt-oss-20b": "RedHatAI/gpt-oss-20b-speculator.eagle3",
        },
    ),
    *_drafts(
        "DFLASH",
        {
            "Qwen3-4B": "z-lab/Qwen3-4B-DFlash-b16",
            "Qwen3-Coder-30B-A3B-Instruct": "z-lab/Qwen3-Coder-30B-A3B-DFlash",
            "gpt-oss-120b": "z-lab/gpt-oss-120b-DFlash",
        },
    ),
]

# What the name of a converted or quantised copy adds before and after the model's. Other words may mean a fine-tune.
_PUBLISHER = r"(?:[\w-]+_|meta-|models--[^/]+--)?"
_FORMAT = r"gguf|awq|gptq|ud|dynamic|of|\d{5}|(?:int|b?f|(?:mx)?fp)\d+|w\d+a\d+|i?q\d(?:_\w{1,2}){0,2}"


def known_draft(model_path: str) -> KnownDraft | None:
    """Find a model's draft by the last part of the model's name or path. A wrong match costs only speed."""
    path = PurePath(model_path.partition(":")[0])
    name = path.parent.parent.name if path.parent.name == "snapshots" else path.name
    for draft in KNOWN_DRAFTS:
        if re.fullmatch(rf"{_PUBLISHER}{re.escape(draft.model)}(?:[-._](?:{_FORMAT}))*", name, re.IGNORECASE):
            return draft
    return None
