"""A GGUF file as a model: the files that its folder would have, and its tensors."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tercel.core.errors import LoadError
from tercel.loader.gguf.families import deepseek, gemma3, gemma4, gpt_oss, granite, llama, phi3, qwen, qwen3_5
from tercel.loader.gguf.file import GgufFile
from tercel.loader.gguf.translation import Translation
from tercel.loader.gguf.vocabulary import end_tokens, tokenizer_files
from tercel.models.settings import Settings
from tercel.models.tensors import Tensors

TRANSLATIONS: dict[str, Translation] = {
    architecture: translation
    for family in (llama, qwen, qwen3_5, granite, phi3, gpt_oss, deepseek, gemma3, gemma4)
    for architecture, translation in family.TRANSLATIONS.items()
}
_ARCHITECTURE = re.compile(rb"general\.architecture\x08\0{3}(.)\0{7}", re.DOTALL)  # the key, its type and its length
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def text_files(path: Path) -> dict[str, str]:
    """The config, the tokenizer and the templates, by their names in a model's folder."""
    file = GgufFile(path)
    settings = _translation(file).settings(file)
    generation = _sampling_defaults(file) | {"suppress_tokens": file.metadata.get("tokenizer.ggml.suppress_tokens")}
    with _naming(file):
        files = tokenizer_files(file.metadata)
        ends = {"eos_token_id": end_tokens(file.metadata)}
    return files | {"config.json": json.dumps(settings | ends), "generation_config.json": json.dumps(generation | ends)}


def model_tensors(path: Path) -> Tensors:
    """The tensors, as they would be after their family's `map_tensors`."""
    file = GgufFile(path)
    translation = _translation(file)
    settings = translation.settings(file)
    with _naming(file):
        return translation.tensors(file.tensors, settings)


def check_start(start: bytes, name: str) -> None:
    """Refuse a file by its first bytes, before the rest downloads. The architecture is among the first keys."""
    key = _ARCHITECTURE.search(start)
    if key and (end := key.end() + ord(key[1])) <= len(start):
        _check_architecture(start[key.end() : end].decode(errors="replace"), name)


def _check_architecture(architecture: str, file: Path | str) -> None:
    if architecture not in TRANSLATIONS:
        supported = ", ".join(TRANSLATIONS)
        raise LoadError(f"the architecture {architecture!r:.60} in {file} is not supported; these are: {supported}")


def _translation(file: GgufFile) -> Translation:
    """Refuse a file that is not a language model of a known family."""
    path = file.path
    kind = file.metadata.get("general.type")
    if kind == "adapter":
        raise LoadError(f"{path} is a LoRA adapter, not a model: merge it into its model with llama-export-lora")
    if kind == "mmproj" or file.architecture == "clip":
        raise LoadError(f"{path} is a projector for images or audio (mmproj): give the language model's file")
    if kind == "imatrix":
        raise LoadError(f"{path} is an importance matrix, not a model")
    if not file.tensors:
        raise LoadError(f"{path} has no tensors: it holds only a vocabulary or other metadata")
    _check_architecture(file.architecture, path)
    if "prism.hadamard.version" in file.metadata:
        raise file.error("weights with a Hadamard rotation (prism.hadamard) are not supported")
    file.only("attention.causal", True)
    return TRANSLATIONS[file.architecture]


def _sampling_defaults(file: GgufFile) -> Settings:
    defaults = {}
    for key, name in _SAMPLING_KEYS.items():
        value = file.metadata.get(f"general.sampling.{key}")
        if value is None:
            continue
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise file.error(f"general.sampling.{key} must be a number, not {value!r:.60}")
        defaults[name] = value
    return defaults


@contextmanager
def _naming(file: GgufFile) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise file.error(str(error)) from error
