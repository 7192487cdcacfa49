"""Finds the models that the flags name. What could not be served is refused before its weights download."""

import re
from functools import partial
from pathlib import Path

from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.loader.config import read_config
from tercel.loader.dflash.config import check_placement, read_dflash_config
from tercel.loader.dflash.variants import block_algorithm
from tercel.loader.folders import SAFETENSORS, read_json
from tercel.loader.hub import find_model, find_text_files
from tercel.loader.memory import available_memory, gigabytes
from tercel.loader.quantised.methods import read_method, refuse_unsupported
from tercel.models.config import ModelConfig
from tercel.models.registry import architecture_name

_BITS = {"int4": 4, "int8": 8, "bfloat16": 16, "float16": 16, "half": 16}
_GGUF_LOADED = 0.9  # the least share of a file that is loaded; the rest may be its vocabulary or an unused layer
_HEAD_NAME = re.compile("eagle|nextn|mtp|assistant|draft|specul", re.IGNORECASE)


def find_target(config: EngineConfig, progress: bool) -> Path:
    where = (config.model_path, config.revision, config.download_dir)
    if config.load_format == "dummy":
        return find_text_files(*where, progress=progress)
    return find_model(*where, progress, check=partial(_check_target, config, progress))


def find_draft_files(config: EngineConfig, name: str, target: ModelConfig, progress: bool) -> Path:
    revision = config.speculative_draft_model_revision
    check = partial(_check_draft, config, target)
    return find_model(name, revision, config.download_dir, progress, is_draft=True, check=check)


def check_config(folder: Path | None, weight_bytes: int) -> None:
    """Refuse a model by its config, or by the tensor names in its index, which may show an undeclared quantisation.

    This is a `hub.Check`, which is why it takes `weight_bytes`.
    """
    if folder is None:
        return
    read_config(folder)
    index = folder / f"{SAFETENSORS}.index.json"
    if index.exists() and isinstance(tensors := read_json(index).get("weight_map"), dict):
        refuse_unsupported(tensors, folder)


def _check_target(config: EngineConfig, progress: bool, folder: Path | None, weight_bytes: int) -> None:
    check_config(folder, weight_bytes)
    needed = least_memory(config, folder, weight_bytes) // config.nnodes
    available = available_memory()
    if config.device != "cuda" and needed > available:  # weights for a GPU only pass through the host's memory
        raise LoadError(
            f"too little memory: the weights of {config.model_path} need at least {gigabytes(needed)}, but "
            f"{gigabytes(available)} is available, so they were not downloaded; try --quantization, or a smaller file"
        )
    draft = config.named_draft
    if weight_bytes and draft and config.algorithm.speculates:  # last, since a GGUF draft downloads whole
        revision = config.speculative_draft_model_revision
        found = find_text_files(draft, revision, config.download_dir, is_draft=True, progress=progress)
        _check_draft(config, read_config(folder) if folder else None, found if found.is_dir() else None, 0)


def least_memory(config: EngineConfig, folder: Path | None, weight_bytes: int) -> int:
    """A lower bound on the bytes that the loaded weights take, so that nothing is refused that would fit."""
    bits = _BITS.get(config.quantization or config.dtype)
    if folder is None:
        return int(weight_bytes * _GGUF_LOADED * (bits or 32) / 32)  # the file may be in float32
    model = read_config(folder, config.context_length)
    if read_method(read_json(folder / "config.json"), folder / "config.json"):
        bits = 4  # the least that codes take once loaded
    # The files may also hold a vision tower, a draft layer or a copy of the embedding, so the config is counted too.
    counts = [layer.weight_count for layer in model.layers]
    elements = model.vocab_size * model.hidden_size + sum(count.active + count.idle for count in counts)
    return min(weight_bytes, elements * (bits or 16) // 8)


def _check_draft(flags: EngineConfig, target: ModelConfig | None, folder: Path | None, weight_bytes: int) -> None:
    """Check the config of a whole model or a block drafter. An EAGLE head cannot be checked without its tensors."""
    if folder is None:
        return
    if algorithm := block_algorithm(folder):
        check_placement(algorithm, flags)
        if target:
            read_dflash_config(folder, algorithm, target)
        return
    config = read_json(folder / "config.json")
    is_head = (
        not config.get("architectures")
        or config.get("num_hidden_layers") == 1
        or "draft_vocab_size" in config
        or _HEAD_NAME.search(architecture_name(config))
    )
    if not is_head:
        check_config(folder, weight_bytes)
