"""Finds the folder of a model by its name, and downloads it if need be."""

import json
from collections.abc import Iterable, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tercel.core.errors import LoadError

SAFETENSORS = "model.safetensors"
PICKLED = "pytorch_model.bin"
_SMALL_FILES = [
    "*config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "chat_template.json",
    "*.jinja",
    "*.index.json",
]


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
    for name in (SAFETENSORS, PICKLED):
        index = folder / f"{name}.index.json"
        if (folder / name).exists():
            return [folder / name]
        if index.exists():
            shards = read_json(index).get("weight_map")
            if not isinstance(shards, dict):
                raise LoadError(f"{index} has no weight_map")
            return [folder / shard for shard in sorted(set(map(str, shards.values())))]
    return sorted(folder.glob("*.safetensors"))


def find_model(
    name: str, revision: str | None, download_dir: str | None, progress: bool, is_draft: bool = False
) -> Path:
    """Return a model's folder. A hub model is downloaded once, and then starts without the network."""
    path = Path(name).expanduser()
    if path.is_dir() or (path.is_file() and path.suffix.lower() == ".gguf"):
        return path
    if path.exists() or path.is_absolute() or name.startswith("."):
        raise LoadError(f"{name} is not a folder")

    from tercel.loader.download import Repository

    repository = Repository(name, revision, download_dir)
    folder = repository.cached()
    needed = ["config.json"] if is_draft else ["config.json", "tokenizer.json"]
    if _has_weights(folder) and all((folder / name).exists() for name in needed):
        return folder
    # The weights come last, so that a cache which has them has everything.
    folder = repository.fetch(_matching(repository.files, _SMALL_FILES))
    repository.fetch(
        _matching(repository.files, ["model*.safetensors"]) or _matching(repository.files, ["pytorch_model*.bin"])
    )
    repository.keep()
    return folder


def find_text_files(name: str, revision: str | None = None, workers_cache: str | None = None) -> Path:
    """Return a folder with a model's config, tokenizer and templates. Its weights are not downloaded."""
    path = Path(name).expanduser()
    if path.is_dir() or path.is_file():
        return path

    from tercel.loader.download import Repository

    for cache in (workers_cache, None):  # a worker on this machine has the files already
        repository = Repository(name, revision, cache)
        if (repository.cached() / "tokenizer.json").exists():
            return repository.cached()
    folder = repository.fetch(_matching(repository.files, _SMALL_FILES))
    repository.keep()
    return folder


def _matching(paths: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [path for path in paths if "/" not in path and any(fnmatch(path, pattern) for pattern in patterns)]


def _has_weights(folder: Path) -> bool:
    files = weight_files(folder)
    return bool(files) and all(file.exists() for file in files)
