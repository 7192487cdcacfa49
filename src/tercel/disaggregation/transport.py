"""What the engine asks of a KV transport. It deals in page numbers, not bytes, so that a transport may use RDMA."""

from collections.abc import Sequence
from typing import Protocol

from tercel.cache.page_bytes import Page

KEY_BYTES = 32

Address = tuple[str, int]


class Transfer(Protocol):
    done: bool  # becomes true by the transport's deadline, whatever the peer does
    failure: str | None  # why the transfer ended short

    def stop(self) -> int:
        """End the transfer, and return how many leading pages have moved whole. No page is touched after this."""


class Transport(Protocol):
    """Moves pages between workers. Only the loop's thread calls it, and no call but `wait` waits for a peer."""

    def listen(self, host: str, port: int) -> Address:
        """Accept peers, and return the address at which they find us. Raises `OSError`."""

    def offer(self, key: bytes, pages: Sequence[Page]) -> Transfer:
        """Let the first peer that names the key fetch from these pages, once."""

    def fetch(self, peer: Address, key: bytes, first: int, pages: Sequence[Page]) -> Transfer:
        """Fill `pages` from the peer's offer, skipping its `first` pages. With no pages this only ends the offer."""

    def wait(self, seconds: float) -> None:
        """Wait up to `seconds`, and return early if a transfer has ended since the last call."""

    def close(self) -> None: ...
