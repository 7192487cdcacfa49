"""Chooses among GGUF files by a tag such as Q4_K_M, going by their names alone."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from tercel.core.errors import LoadError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TAG = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?FP?(?:16|32)|(?:MX|NV)FP4)\w*", re.IGNORECASE)
# Files that are named after a model but are not one: a vision projector, an importance matrix, an MTP layer.
_COMPANION = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)


def has_gguf_suffix(path: str) -> bool:
    return path.lower().endswith(".gguf")


def gguf_models(paths: Iterable[str]) -> list[str]:
    """The GGUF models among these files. A split model is listed by its first part."""
    models = (path for path in paths if has_gguf_suffix(path) and not _COMPANION.search(PurePosixPath(path).name))
    return sorted({parts_of(path)[0] for path in models})


def parts_of(path: str) -> list[str]:
    """All the files of the model that this file belongs to, in order."""
    part = _PART.search(path)
    if part is None or not 1 <= int(part[1]) <= int(part[2]):
        return [path]
    return [f"{path[: part.start(1)]}{number:05}{path[part.end(1) :]}" for number in range(1, int(part[2]) + 1)]


def named_exactly(tag: str, paths: Sequence[str]) -> list[str]:
    """The models whose path, file name or tag is exactly `tag`, ignoring case. They are tried in that order."""
    tag = tag.lower()
    files = {parts_of(path)[0] for path in paths if has_gguf_suffix(path) and f"/{path.lower()}".endswith(f"/{tag}")}
    if tag in map(str.lower, files):
        return [file for file in files if file.lower() == tag]
    return sorted(files) or [model for model in gguf_models(paths) if _tag_of(model).lower() == tag]


def choose(repository: str, tag: str, paths: Sequence[str]) -> list[str]:
    """The files of the one model with this tag. If none has it exactly, Q4_K_XL also finds UD-Q4_K_XL."""
    models = gguf_models(paths)
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}[-./]", re.IGNORECASE)
    found = named_exactly(tag, paths) or [model for model in models if word.search(model)]
    if len(found) > 1:
        raise LoadError(f"{repository} has several files for {tag}; put one after the colon: {', '.join(found)}")
    if not found:
        there = f"it has {list_tags(models)}" if models else "it has no GGUF models, so leave the tag out"
        raise LoadError(f"{repository} has no GGUF file for {tag}; {there}")
    parts = parts_of(found[0])
    if missing := sorted(set(parts) - set(paths)):
        raise LoadError(f"{repository} lacks {missing[0]}, which is a part of {tag}")
    return parts


def list_tags(models: Sequence[str]) -> str:
    """What to ask for to get each model: its tag, or its path where that is not enough."""
    tags = [_tag_of(model) for model in models]
    counts = Counter(map(str.lower, tags))
    return ", ".join(tag if tag and counts[tag.lower()] == 1 else path for tag, path in zip(tags, models, strict=True))


def _tag_of(path: str) -> str:
    return str(["", *_TAG.findall(path)][-1])
