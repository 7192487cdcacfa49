"""Finds the folder of a model by its name, and downloads it if need be."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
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
    if path.is_dir():
        return path
    if path.exists() or path.is_absolute() or name.startswith("."):
        raise LoadError(f"{name} is not a folder")

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    class Silent(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]

    def fetch(patterns: list[str], offline: bool = False) -> Path:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                cache_dir=download_dir,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],  # subfolders hold copies in other formats
                local_files_only=offline,
                tqdm_class=None if progress else Silent,
            )
        )

    try:
        return _fetch_once(fetch, ["config.json"] if is_draft else ["config.json", "tokenizer.json"])
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise LoadError(f"{name} is not a folder, and could not be downloaded from the hub: {reason}") from error


def _fetch_once(fetch: Callable[..., Path], needed: Sequence[str]) -> Path:
    """Return the cached folder if it has the weights and the `needed` files, and otherwise download them."""
    weights = ["model*.safetensors"]
    with suppress(FileNotFoundError):
        folder = fetch(_SMALL_FILES + weights, offline=True)
        if _has_weights(folder) and all((folder / name).exists() for name in needed):
            return folder
    # The weights come last, so that a cache which has them has everything.
    fetch(_SMALL_FILES)
    folder = fetch(weights)
    return folder if _has_weights(folder) else fetch(["pytorch_model*.bin"])


def _has_weights(folder: Path) -> bool:
    files = weight_files(folder)
    return bool(files) and all(file.exists() for file in files)
