"""What a folder holds: a model and its weights, GGUF files, an adapter, or other models."""

import json
import logging
import os
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

from tercel.core.errors import LoadError
from tercel.loader.tags import gguf_models

SAFETENSORS = "model.safetensors"
ADAPTER = "adapter_config.json"
_MERGE = "merge it into its base model with PEFT's merge_and_unload(), and serve the result"
_MOST_LISTED = 20


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise LoadError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise LoadError(f"{path} must hold a JSON object")
    return content


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights. Those that an index names may be missing."""
    return [folder / name for name in weight_names(folder, [path.name for path in folder.glob("*")])]


def weight_names(folder: Path, names: Collection[str]) -> list[str]:
    """Choose the weight files among `names`, the files of a folder or a repository. An index is read from `folder`."""
    for name in (SAFETENSORS, "pytorch_model.bin"):
        index = folder / f"{name}.index.json"
        if name in names:
            return [name]
        if index.name in names:
            shards = read_json(index).get("weight_map")
            if not isinstance(shards, dict):
                raise LoadError(f"{index} has no weight_map")
            return sorted(set(map(str, shards.values())))
    beside = [name for name in names if "/" not in name and not name.startswith(("adapter_", "."))]
    return sorted(name for name in beside if name.endswith(".safetensors"))


def model_in(folder: Path) -> Path:
    """Return the folder, or the one GGUF model in it. Raises if it holds only an adapter, or is a folder of models."""
    has_config = os.path.exists(folder / "config.json")
    has_adapter = os.path.exists(folder / ADAPTER)
    if has_config and weight_files(folder):
        if has_adapter:
            _warn_of_adapter(folder)
        return folder
    if has_adapter:
        raise adapter_error(str(folder), folder)
    ggufs = gguf_models(_below(folder, "*.[gG][gG][uU][fF]"))
    folders = [] if has_config else [str(Path(config).parent) for config in _below(folder, "config.json")]
    if len(ggufs) == 1 and set(folders) <= {str(Path(ggufs[0]).parent)}:
        return folder / ggufs[0]
    if models := sorted(folders + ggufs):
        more = f", and {len(models) - _MOST_LISTED} more" if len(models) > _MOST_LISTED else ""
        listed = ", ".join(models[:_MOST_LISTED])
        raise LoadError(f"{folder} is a folder of models; give the path of one of them: {listed}{more}")
    return folder


def adapter_error(name: str, folder: Path) -> LoadError:
    base = read_json(folder / ADAPTER).get("base_model_name_or_path")
    purpose = f" for {base!r}" if base else ""
    return LoadError(f"{name} is a LoRA or other adapter{purpose}, and adapters are not supported: {_MERGE}")


@cache  # a model is looked up more than once in a start
def _warn_of_adapter(folder: Path) -> None:
    logging.getLogger("tercel").warning("The adapter in %s is NOT applied. To use it, %s", folder, _MERGE)


def _below(folder: Path, pattern: str) -> list[str]:
    """Find files up to two subfolders deep, which covers OWNER/REPO/ and a cache's snapshots/COMMIT/."""
    found = [path for depth in range(3) for path in folder.glob("*/" * depth + pattern)]
    relative = [path.relative_to(folder) for path in found if os.path.isfile(path)]
    return [str(path) for path in relative if not any(part.startswith(".") for part in path.parts)]
