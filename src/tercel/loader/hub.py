"""Finds a model by its name: on this machine, in the cache, or on the hub. What is cached needs no network."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from tercel.core.errors import LoadError
from tercel.loader import tags
from tercel.loader.download import Repository
from tercel.loader.folders import ADAPTER, adapter_error, model_in, weight_files, weight_names

# Called before weights download, and raises to refuse them. It gets the config's folder (None for a GGUF file), and
# the size of the weights in bytes, which is 0 if they have not been listed yet.
Check: TypeAlias = Callable[[Path | None, int], None]

# Bookmark keys. The other keys are GGUF tags and file paths, which cannot clash with these.
_WHOLE_MODEL = ""
_TEXT_FILES = "/"
_GGUF_START_BYTES = 4096
# Only one subfolder is matched, since the others hold copies of the model in other formats.
_TEXT_FILE = re.compile(
    r"[^/]*(config\.json|\.index\.json|\.jinja)|(tokenizer|special_tokens_map|added_tokens|chat_template)\.json"
    r"|additional_chat_templates/[^/]*\.jinja"
    r"|mask_embedding\.pt"  # never opened: a block drafter that has it is refused
)


@contextmanager
def _explaining_file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LoadError(f"cannot read {error.filename}: {error.strerror}") from error


@_explaining_file_errors()
def find_model(
    name: str,
    revision: str | None,
    download_dir: str | None,
    progress: bool,
    is_draft: bool = False,
    check: Check = lambda folder, weight_bytes: None,
) -> Path:
    """Return a model's folder, or its (first) GGUF file. `name` is a path, OWNER/REPO or OWNER/REPO:TAG."""
    if local := _find_local(name):
        return local
    name, _, tag = name.partition(":")
    repository = Repository(name, revision, download_dir)
    if tag:
        return _cached_gguf(repository, tag) or _download_gguf(repository, tag, progress, check)
    if cached := _cached_model(repository, is_draft):
        return model_in(cached)

    folder = _download_text_files(repository, is_draft, lambda folder: check(folder, 0))
    sizes = repository.files
    paths = weight_names(folder, sizes)
    if not paths:
        raise _no_model_error(repository, "no weights in safetensors or PyTorch's format")
    if absent := [path for path in paths if path not in sizes]:
        raise LoadError(f"{name} on the hub lacks {absent[0]}, which its index names")
    if repository.missing_bytes(paths):
        check(folder, sum(sizes[path] for path in paths))
    repository.fetch(paths, progress)
    repository.move_ref()
    repository.bookmark(_WHOLE_MODEL, ".")
    return model_in(folder)


@_explaining_file_errors()
def find_text_files(
    name: str,
    revision: str | None = None,
    download_dir: str | None = None,
    is_draft: bool = False,
    progress: bool = False,
) -> Path:
    """Like `find_model`, but download only the config, the tokenizer and the templates. A GGUF file comes whole."""
    if local := _find_local(name):
        return local
    name, _, tag = name.partition(":")
    repository = Repository(name, revision, download_dir)
    if tag:
        return _cached_gguf(repository, tag) or _download_gguf(repository, tag, progress, lambda *_: None)
    if cached := _cached_text_files(repository, is_draft):
        return cached
    folder = _download_text_files(repository, is_draft, lambda folder: None)
    repository.move_ref()
    repository.bookmark(_TEXT_FILES, ".")
    return folder


def is_cached(name: str, revision: str | None, download_dir: str | None) -> bool:
    """Whether `find_text_files` would find a hub model in this cache."""
    name, _, tag = name.partition(":")
    repository = Repository(name, revision, download_dir)
    try:
        return bool(_cached_gguf(repository, tag) if tag else _cached_text_files(repository, is_draft=False))
    except OSError:  # such as another user's folder
        return False


def is_draft_cached(name: str, download_dir: str | None) -> bool:
    """Whether this cache has the whole of a hub draft, so that `find_model` needs no network for it."""
    try:
        return bool(_cached_model(Repository(name, None, download_dir), is_draft=True))
    except (OSError, ValueError, LoadError):  # such as a damaged ref or index
        return False


@_explaining_file_errors()
def find_file(name: str, download_dir: str | None) -> Path:
    """Return a file on this machine, or OWNER/REPO/PATH from the hub."""
    local = Path(name).expanduser()
    if local.is_file():
        return local
    if local.is_absolute() or name.startswith(".") or len(local.parts) < 3 or local.parent.is_dir():
        raise LoadError(f"{name} is not a file")
    owner, model, *rest = local.parts
    path = "/".join(rest)
    repository = Repository(f"{owner}/{model}", None, download_dir)
    for cached in (repository.cached() / path, repository.bookmarked(path)):
        if cached and cached.is_file():
            return cached
    if path not in repository.files:
        raise LoadError(f"{name} is not a file, here or in {repository.name} on the hub")
    folder = repository.fetch([path])
    repository.bookmark(path, path)
    return folder / path


def _find_local(name: str) -> Path | None:
    path = Path(name).expanduser()
    if path.is_dir():
        return model_in(path)
    if path.is_file() and (tags.has_gguf_suffix(name) or _starts_as_gguf(path)):
        return path
    if path.exists():
        raise LoadError(f"{name} is not a folder or a .gguf file; if it is part of a model, give the model's folder")
    if path.is_absolute() or name.startswith("."):
        raise LoadError(f"{name} is not a folder or a file")
    if tags.has_gguf_suffix(name) and ":" not in name and name.count("/") != 1:
        raise LoadError(f"{name} is not a file; for one on the hub, write OWNER/REPO:{path.name}")
    return None


def _starts_as_gguf(file: Path) -> bool:
    """Whether a file starts with GGUF's magic bytes. Some programs name such files by a hash, without the suffix."""
    with suppress(OSError), file.open("rb") as stream:
        return stream.read(4) == b"GGUF"
    return False


def _needed_text_files(is_draft: bool) -> list[str]:
    return ["config.json"] if is_draft else ["config.json", "tokenizer.json"]


def _has_text_files(folder: Path, is_draft: bool) -> bool:
    return _all_exist(folder / name for name in _needed_text_files(is_draft))


def _cached_model(repository: Repository, is_draft: bool) -> Path | None:
    """Find a cached folder that has the whole model.

    The bookmark is tried too, since another program may have moved the ref to a commit that it downloaded only in part.
    """
    for folder in filter(None, (repository.cached(), repository.bookmarked(_WHOLE_MODEL))):
        weights = weight_files(folder)
        if weights and _all_exist(weights) and _has_text_files(folder, is_draft):
            return folder
    return None


def _cached_text_files(repository: Repository, is_draft: bool) -> Path | None:
    """Find a cached folder that has all the text files.

    A program that wanted only the tokenizer leaves out generation_config.json, which has the end tokens. So a folder
    without that file counts only if it has the weights, or if Tercel downloaded it.
    """
    if model := _cached_model(repository, is_draft):
        return model
    folder = repository.cached()
    is_whole = (folder / "generation_config.json").exists() or folder == repository.bookmarked(_TEXT_FILES)
    return folder if is_whole and _has_text_files(folder, is_draft) else None


def _download_text_files(repository: Repository, is_draft: bool, check: Callable[[Path], None]) -> Path:
    files = repository.files
    has_weights = any(path.endswith((".safetensors", ".bin")) and not path.startswith("adapter_") for path in files)
    if "config.json" not in files or (not has_weights and (ADAPTER in files or tags.gguf_models(files))):
        raise _no_model_error(repository, "no config.json")
    needed = _needed_text_files(is_draft)
    # The files that mark a cache as complete come last.
    paths = sorted(filter(_TEXT_FILE.fullmatch, files), key=needed.__contains__)
    folder = repository.fetch(paths)
    check(folder)
    if not _has_text_files(folder, is_draft):
        raise LoadError(
            f"{repository.name} has no tokenizer.json: use a copy that has one, "
            "or give it as --speculative-draft-model-path if it is a draft head"
        )
    return folder


def _no_model_error(repository: Repository, lack: str) -> LoadError:
    name = repository.name
    if models := tags.gguf_models(repository.files):
        return LoadError(f"{name} holds GGUF files; ask for {name}:TAG, with one of {tags.list_tags(models)}")
    if ADAPTER in repository.files:
        return adapter_error(name, repository.fetch([ADAPTER]))
    return LoadError(f"{name} on the hub has {lack}")


def _cached_gguf(repository: Repository, tag: str) -> Path | None:
    """Find the cached GGUF model that matches the tag exactly, or that the tag was resolved to before.

    A loose match is not accepted, since the hub may have a better one than the cache has.
    """
    folder = repository.cached()
    found = tags.named_exactly(tag, [str(path.relative_to(folder)) for path in folder.rglob("*")])
    for first in (folder / found[0] if len(found) == 1 else None, repository.bookmarked(tag.lower())):
        if first and _all_exist(map(first.with_name, tags.parts_of(first.name))):
            return first
    return None


def _download_gguf(repository: Repository, tag: str, progress: bool, check: Check) -> Path:
    from tercel.loader.gguf.model import check_start

    sizes = repository.files
    parts = tags.choose(repository.name, tag, list(sizes))
    if repository.missing_bytes(parts):
        check_start(repository.read_start(parts[0], _GGUF_START_BYTES), f"{repository.name}:{parts[0]}")
        check(None, sum(sizes[part] for part in parts))
    folder = repository.fetch(parts, progress)
    repository.bookmark(tag.lower(), parts[0])
    return folder / parts[0]


def _all_exist(files: Iterable[Path]) -> bool:
    return all(file.exists() for file in files)
