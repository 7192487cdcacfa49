"""What the engine asks of a transport. It is in terms of page numbers, so that one may move them by RDMA."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from tercel.backends.base import KV_BYTES, Halves
from tercel.models.base import Model

KEY_BYTES = 32

Address = tuple[str, int]


class Pages:
    """The KV of the target and of its draft, which share page numbers."""

    def __init__(self, models: Sequence[Model], page_size: int) -> None:
        self._models = [(model, model.kv_bytes_per_token // KV_BYTES * page_size) for model in models]
        self.values = sum(values for _, values in self._models)  # in one page

    def read(self, pages: Sequence[int], out: Halves) -> None:
        for model, part in self._parts(len(pages), out):
            model.export_kv(pages, part)

    def write(self, pages: Sequence[int], data: Halves) -> None:
        for model, part in self._parts(len(pages), data):
            model.import_kv(pages, part)

    def _parts(self, pages: int, data: Halves) -> Iterator[tuple[Model, Halves]]:
        for model, values in self._models:
            yield model, data[: pages * values]
            data = data[pages * values :]


class Transfer(Protocol):
    done: bool  # becomes true by the transport's deadline, whatever the peer does
    failure: str | None  # why it ended short

    def stop(self) -> int:
        """How many leading pages have moved whole. No page is read or written after this returns."""


class Transport(Protocol):
    """Only the loop's thread calls it, and no call but `wait` waits for a peer."""

    def listen(self, host: str, port: int) -> Address:
        """Raises `OSError`."""

    def offer(self, key: bytes, pages: Sequence[int]) -> Transfer:
        """Let the first peer that names the key fetch from these pages, once."""

    def fetch(self, peer: Address, key: bytes, first: int, pages: Sequence[int]) -> Transfer:
        """Fill `pages` from the peer's offer, skipping its `first` pages. With no pages this only ends the offer."""

    def wait(self, seconds: float) -> None:
        """Return early if a transfer has ended since the last call."""

    def close(self) -> None: ...
