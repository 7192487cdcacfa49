"""What the sources of KV below the pool have in common: a prefill worker, and the prompt cache on disk."""

from collections.abc import Mapping
from typing import Protocol

from tercel.cache.lease import Lease
from tercel.cache.pool import PagePool
from tercel.scheduling.sequence import Fetch, SequenceState


class KVConnector(Protocol):
    """Moves KV between the pool and somewhere else. Only `wait` and `close` wait for anything."""

    @property
    def busy(self) -> bool:
        """Whether `collect` will have something to act on."""

    @property
    def held_leases(self) -> list[Lease]:
        """The leases that it has taken over from ended sequences. Each is closed within a deadline."""

    def fetch(self, seq: SequenceState) -> Fetch | None:
        """Start to fill the lease of a sequence that has just been admitted, if there may be KV to get."""

    def collect(self) -> None:
        """Act on the transfers that have ended."""

    def wait(self, seconds: float) -> None:
        """Return early if a transfer has ended since the last call."""

    def close(self) -> None: ...


def accept_pages(seq: SequenceState, pool: PagePool, ends: Mapping[int, int], arrived: int) -> int:
    """Count the pages that have arrived as computed, like a cache hit, and return their tokens.

    `ends` is what `PagePool.prepare_to_receive` was given. The sequence computes the rest.
    """
    first = len(seq.lease.shared)
    if not pool.can_resume(seq.lease, first + arrived):
        start_over(seq, pool)
        return 0
    pool.mark_received(seq.lease, ends, first + arrived)
    seq.computed += arrived * pool.page_size
    pool.commit(seq.lease, seq.tokens, seq.computed)
    return arrived * pool.page_size


def open_lease(seq: SequenceState, pool: PagePool) -> None:
    request = seq.request
    seq.lease = pool.open(seq.tokens, seq.reusable, request.cache_salt, seq.generated, request.prefill_only)


def start_at_hit(seq: SequenceState) -> None:
    """Count the lease's cache hit as computed."""
    seq.computed = seq.lease.length
    if not seq.retractions:
        seq.cached_tokens = seq.computed


def start_over(seq: SequenceState, pool: PagePool) -> None:
    """Reopen the lease at its cache hit, since its windows or recurrent state need pages that will not arrive."""
    pool.close(seq.lease)
    open_lease(seq, pool)
    start_at_hit(seq)
