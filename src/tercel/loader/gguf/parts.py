"""The files of a model that `llama-gguf-split` has cut up."""

from pathlib import Path

from tercel.core.errors import LoadError
from tercel.loader.tags import parts_of


def find_parts(path: Path) -> list[Path]:
    """All the parts in order, given any one. A whole file is its own only part."""
    parts = [path.with_name(name) for name in parts_of(path.name)]
    for part in parts:
        if not part.is_file():
            raise LoadError(f"{part} is missing: put all {len(parts)} parts of the model in one folder")
    return parts
