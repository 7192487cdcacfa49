"""Downloads files of one commit of a hub repository, into the cache that other Hugging Face programs use too."""

import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tercel.core.errors import LoadError
from tercel.loader.download_progress import showing_download
from tercel.loader.memory import gigabytes

_BOOKMARKS = "tercel-bookmarks-1"  # beside the cache's refs; the number is the version of the format
_ABANDONED_SECONDS = 600


class Repository:
    """One revision of a hub repository.

    The methods import the hub's client themselves, since a start from the cache does not need it.
    """

    def __init__(self, name: str, revision: str | None, cache: str | None) -> None:
        from huggingface_hub.constants import HF_HUB_CACHE

        self.name = name
        self._revision = revision or "main"
        self._cache = Path(cache or HF_HUB_CACHE).expanduser().resolve()
        self._root = self._cache / f"models--{name.replace('/', '--')}"
        self._snapshots = self._root / "snapshots"
        self._ref = self._root / "refs" / self._revision

    def cached(self) -> Path:
        """The folder of what was last downloaded of this revision. It may not exist."""
        return self._snapshots / (self._ref.read_text().strip() if self._ref.is_file() else self._revision)

    def bookmarked(self, key: str) -> Path | None:
        """The path that `bookmark` was given under this key. It may have been deleted since."""
        bookmark = self._bookmark(key)
        return self._snapshots / bookmark.read_text() if bookmark.is_file() else None

    @property
    def files(self) -> dict[str, int]:
        """The size of each file on the hub, by its path."""
        return {path: size for path, (size, _) in self._listing.items()}

    def missing_bytes(self, paths: Iterable[str]) -> int:
        """How much of these files is not in the cache, under this commit or any other."""
        missing = 0
        for path in paths:
            size, blob = self._listing[path]
            if not ((self._snapshots / self._commit / path).exists() or (self._root / "blobs" / blob).exists()):
                missing += size
        return missing

    def fetch(self, paths: Sequence[str], progress: bool = False) -> Path:
        """Download those of the files that the cache lacks, in order, and return the commit's folder."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

        class Silent(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]

        missing = self.missing_bytes(paths)
        started = time.time()
        with self._explaining_errors():
            if missing:
                self._delete_partial("*", idle_since=started - _ABANDONED_SECONDS)
                self._check_disk(missing)
            # The cache is watched, because another rank or replica may be the one that downloads.
            with showing_download(self.name, missing, self._blob_bytes, shown=progress and missing > 0):
                for path in paths:
                    hf_hub_download(self.name, path, revision=self._commit, cache_dir=self._cache, tqdm_class=Silent)
                    self._delete_partial(self._listing[path][1], idle_since=started)
        return self._snapshots / self._commit

    def read_start(self, path: str, count: int) -> bytes:
        """Read a file's first bytes from the hub."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        url = hf_hub_url(self.name, path, revision=self._commit)
        headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
        # The reply is streamed, since a proxy may ignore the range.
        with self._explaining_errors(), get_session().stream("GET", url, headers=headers, timeout=60) as response:
            hf_raise_for_status(response)
            return next(response.iter_bytes(count), b"")

    def move_ref(self) -> None:
        """Point the revision at what was fetched, so that later starts find it without the network."""
        if self.cached().name != self._commit:
            self._write(self._ref, self._commit)

    def bookmark(self, key: str, path: str) -> None:
        """Record a fetched path under a key, so that `bookmarked` finds it without the network.

        An existing ref is not moved, since that would hide the files of the commit that it points to.
        """
        self._write(self._bookmark(key), f"{self._commit}/{path}")
        if not self._ref.exists():
            self.move_ref()

    @cached_property
    def _commit(self) -> str:
        """The revision's commit, from a file's metadata. Behind a proxy, the repository's info may name another one."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        files = self._list(self._revision)
        if not files:
            raise LoadError(f"{self.name} on the hub has no files")
        path = "config.json" if "config.json" in files else max(files, key=files.__getitem__)
        with self._explaining_errors():
            commit = get_hf_file_metadata(hf_hub_url(self.name, path, revision=self._revision)).commit_hash
        if not (commit and commit.isalnum()):
            raise LoadError(f"the hub names no commit for {self.name}: check HF_ENDPOINT")
        return commit

    @cached_property
    def _listing(self) -> dict[str, tuple[int, str]]:
        return self._list(self._commit)

    def _list(self, revision: str) -> dict[str, tuple[int, str]]:
        """Each file's size, and the name of its blob in the cache."""
        from huggingface_hub.hf_api import HfApi, RepoFile

        with self._explaining_errors():
            entries = HfApi().list_repo_tree(self.name, revision=revision, recursive=True)
            files = [entry for entry in entries if isinstance(entry, RepoFile)]
        return {file.path: (file.size, file.lfs.sha256 if file.lfs else file.blob_id) for file in files}

    def _delete_partial(self, blob: str, idle_since: float) -> None:
        """Delete the partial files that killed downloads left. The hub's client never resumes or deletes them."""
        for partial in (self._root / "blobs").glob(f"{blob}.*.incomplete"):
            with suppress(OSError):
                if partial.stat().st_mtime < idle_since:
                    partial.unlink()

    def _check_disk(self, missing: int) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(self._root).free
        if missing - self._blob_bytes("*.incomplete") > free:  # another process may be partway through these files
            raise LoadError(
                f"too little disk space: {self.name} needs {gigabytes(missing)}, but {self._cache} has "
                f"{gigabytes(free)} free; make room, or pass --download-dir"
            )

    def _blob_bytes(self, pattern: str = "*") -> int:
        total = 0
        for blob in (self._root / "blobs").glob(pattern):
            with suppress(FileNotFoundError):  # a file is renamed when it is complete
                total += blob.stat().st_size
        return total

    def _bookmark(self, key: str) -> Path:
        return self._root / _BOOKMARKS / quote(f"{self._revision}:{key}", safe="")

    def _write(self, path: Path, text: str) -> None:
        unfinished = self._root / f"unfinished.{os.getpid()}"
        with suppress(OSError):  # with a read-only cache the model still loads, but a start may ask the hub
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished.write_text(text)
            unfinished.replace(path)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except LoadError:
            raise
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            raise LoadError(self._explain(error)) from error

    def _explain(self, error: BaseException) -> str:
        from huggingface_hub import constants, errors, get_token

        name = self.name
        log_in = "set HF_TOKEN, or run `hf auth login`"
        match error:
            case errors.LocalEntryNotFoundError() if error.__cause__:
                return self._explain(error.__cause__)
            case errors.HFValidationError():
                return f"{name} is not a folder, nor a name of the form OWNER/REPO"
            case errors.OfflineModeIsEnabled():
                return f"{name} is not a folder, {self._cache} lacks the files, and HF_HUB_OFFLINE forbids a download"
            case errors.GatedRepoError():
                token = "with the account of your token (HF_TOKEN)" if get_token() else f"and {log_in}"
                return f"{name} is gated: accept its licence at {constants.ENDPOINT}/{name}, {token}"
            # Without a token, the hub answers 401 for a name that it lacks as well as for a private one.
            case errors.HfHubHTTPError() if isinstance(error, errors.RepositoryNotFoundError) or (
                error.response.status_code == 401 and not get_token()
            ):
                private = "your token (HF_TOKEN) must have access to it" if get_token() else log_in
                return f"{name} is neither a folder nor a model on the hub: check the name. If it is private, {private}"
            case errors.RevisionNotFoundError():
                return f"{name} has no branch, tag or commit {self._revision}"
            case errors.HfHubHTTPError() if error.response.status_code == 401:
                return f"the hub refused your token for {name}: to replace it, {log_in}"
            case OSError(errno=int(), filename=str()):
                return f"cannot keep {name} in {self._cache}: {error.strerror}; pass another --download-dir"
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        return f"{name} is not a folder, and could not be downloaded from {constants.ENDPOINT}: {reason}"
