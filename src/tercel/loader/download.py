"""Downloads files of one commit of a hub repository, into the cache that other Hugging Face programs use too."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, list_repo_tree
from huggingface_hub.hf_api import RepoFile

from tercel.core.errors import LoadError


class Repository:
    def __init__(self, name: str, revision: str | None, cache: str | None) -> None:
        self.name = name
        self._revision = revision or "main"
        self._cache = Path(cache or constants.HF_HUB_CACHE).expanduser().resolve()
        self._root = self._cache / f"models--{name.replace('/', '--')}"
        self._ref = self._root / "refs" / self._revision

    def cached(self) -> Path:
        """The folder of what was last downloaded of this revision. It may not exist."""
        return self._root / "snapshots" / (self._ref.read_text().strip() if self._ref.is_file() else self._revision)

    @cached_property
    def files(self) -> dict[str, RepoFile]:
        return self._list(self._commit)

    def fetch(self, paths: Sequence[str]) -> Path:
        """Download those of the files that the cache lacks, and return the commit's folder."""
        with self._explaining_errors():
            for path in paths:
                hf_hub_download(self.name, path, revision=self._commit, cache_dir=self._cache)
        return self._root / "snapshots" / self._commit

    def keep(self) -> None:
        """Point the revision at what was fetched, so that later starts find it without the network."""
        if self.cached().name != self._commit:
            self._ref.parent.mkdir(parents=True, exist_ok=True)
            unfinished = self._root / f"ref.{os.getpid()}"
            unfinished.write_text(self._commit)
            unfinished.replace(self._ref)

    @cached_property
    def _commit(self) -> str:
        """Ask a file for its commit. Where HF_ENDPOINT names a proxy, the model's info may name another."""
        files = self._list(self._revision)
        if not files:
            raise LoadError(f"{self.name} on the hub has no files")
        path = "config.json" if "config.json" in files else max(files, key=lambda path: files[path].size)
        with self._explaining_errors():
            commit = get_hf_file_metadata(hf_hub_url(self.name, path, revision=self._revision)).commit_hash
        if not (commit and commit.isalnum()):
            raise LoadError(f"{constants.ENDPOINT} names no commit for {self.name}: check HF_ENDPOINT")
        return commit

    def _list(self, revision: str) -> dict[str, RepoFile]:
        with self._explaining_errors():
            entries = list_repo_tree(self.name, revision=revision, recursive=True)
            return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
            raise LoadError(
                f"{self.name} is not a folder, and could not be downloaded from the hub: {reason}"
            ) from error
