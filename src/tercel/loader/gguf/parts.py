"""The files of a model that `llama-gguf-split` has cut up."""

import re
from pathlib import Path

from tercel.core.errors import LoadError

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


def find_parts(path: Path) -> list[Path]:
    """All the parts in order, given any one. A whole file is its own only part."""
    match = _PART.fullmatch(path.name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [path]
    stem, _, total, suffix = match.groups()
    parts = [path.with_name(f"{stem}-{number:05}-of-{total}{suffix}") for number in range(1, int(total) + 1)]
    for part in parts:
        if not part.is_file():
            raise LoadError(f"{part} is missing: put all {len(parts)} parts of the model in one folder")
    return parts
