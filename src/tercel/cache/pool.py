"""The pool of KV pages and recurrent states: leases over all cache groups, and the prefix cache that they share."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tercel.cache.events import Journal
from tercel.cache.keys import KeyScheme
from tercel.cache.lease import Lease
from tercel.cache.pages import PageAllocator
from tercel.cache.prefix_cache import PrefixCache
from tercel.cache.resume_points import Worth, resume_points
from tercel.cache.shape import PoolShape
from tercel.cache.snapshots import StateAllocator


class Reservation(NamedTuple):
    """What a request is expected to need."""

    lease: Lease
    expected_length: int
    run: int  # the most slots that one step adds


class Usage(NamedTuple):
    """Tokens, which add up to the pool's size."""

    free: int
    evictable: int
    held: int


class PagePool:
    """`reuse` turns the prefix cache on. A `journal` is told of every change to it."""

    def __init__(self, shape: PoolShape, keys: KeyScheme, reuse: bool = True, journal: Journal | None = None) -> None:
        self.page_size = shape.page_size
        self.keys = keys
        self.reuse = reuse
        self.groups = [
            (StateAllocator if group.recurrent else PageAllocator)(index, group, pages, shape.page_size)
            for index, (group, pages) in enumerate(zip(shape.groups, shape.pages, strict=True))
        ]
        self.states = [group for group in self.groups if isinstance(group, StateAllocator)]
        self._paged = [group for group in self.groups if isinstance(group, PageAllocator)]
        self._windows = [group for group in self._paged if group.window]
        # This group has a page for every cached or leased token.
        self.full = next(group for group in self._paged if shape.groups[group.index].keeps_every_token)
        self.cache = PrefixCache(self.groups, self.full, keys, shape.page_size, journal)

    def usage(self) -> Usage:
        """How the pool's tokens are used. The group that is closest to running out stands for the pool."""
        group = min((self.full, *self._windows, *self.states), key=lambda group: group.available / group.size)
        tokens = self.full.size * self.page_size
        free = tokens * group.free // group.size
        available = tokens * group.available // group.size
        return Usage(free, evictable=available - free, held=tokens - available)

    def pages_for(self, slots: int) -> int:
        return -(-slots // self.page_size)

    def open(self, tokens: Sequence[int], usable: int, salt: str, generated: int = 0, hand_off: bool = False) -> Lease:
        """Lock the longest prefix of the first `usable` tokens that every group can serve.

        The last `generated` tokens are a reply's. With `hand_off`, the lease will keep all that a peer needs to resume
        after the same tokens.
        """
        pages = self._whole_pages(usable)
        path = self.cache.match(tokens, pages, salt)
        lease = Lease(len(self.groups), self.page_size, salt)
        hit = self.cache.resumable(path)
        lease.shared += path[:hit]
        lease.prompt_length = len(tokens) - generated
        lease.hand_off_page = pages if hand_off else 0
        if self.reuse and self.states:
            lease.resume_pages = resume_points(path, hit, usable, lease.prompt_length, self._whole_pages)
        elif self.reuse:
            lease.resume_pages = {len(path): Worth.FORK} if path and path[-1].children else {}
            lease.resume_pages[pages] = Worth.PROMPT_END
        lease.length = hit * self.page_size
        for group in self.groups:
            group.open(lease)
        self._rewind_draft(lease)
        return lease

    def has_room(self, reservations: Sequence[Reservation]) -> bool:
        return all(sum(group.reserved(*entry) for entry in reservations) <= group.available for group in self.groups)

    def extend(self, lengths: Sequence[tuple[Lease, int]]) -> bool:
        """Grow every lease to its length, evicting as needed, or change nothing. This is the only way to get slots."""
        missing = {group: [group.missing(lease, length) for lease, length in lengths] for group in self.groups}
        if any(sum(counts) > group.available for group, counts in missing.items()):
            return False
        for index, (lease, length) in enumerate(lengths):
            for group, counts in missing.items():
                for _ in range(counts[index]):
                    self.cache.make_room(group)
                    group.grow(lease)
            lease.length = length
        return True

    def expect_branch(self, lease: Lease, tokens: int) -> None:
        """Note that another request will resume after this many of the lease's tokens."""
        page = self._whole_pages(tokens)
        lease.resume_pages[page] = max(lease.resume_pages.get(page, Worth.FORK), Worth.FORK)

    def plan_snapshots(self, runs: Sequence[tuple[Lease, int]]) -> None:
        """Find slots for the snapshots of a step, given each lease and the end of its run. Some may get none."""
        for group in self.states:
            wanted = [(worth, lease, page) for lease, end in runs for page, worth in group.wanted(lease, end).items()]
            for worth, lease, page in sorted(wanted, key=lambda entry: -entry[0]):
                if group.has_room_for(worth):
                    self.cache.make_room(group)
                    group.add_snapshot(lease, page)

    def commit(self, lease: Lease, tokens: Sequence[int], length: int, trim: bool = True) -> None:
        """Share what the first `length` slots fill, and let go of what is behind. `trim` frees the later slots."""
        if trim:
            kept = self.pages_for(length)
            for paged in self._paged:
                paged.truncate(lease, kept)
            lease.length = length
        if self.reuse:
            for _ in range(len(lease.shared), self._whole_pages(length)):
                self.cache.share(lease, tokens)
        for window in self._windows:
            # The same tokens, sent again or handed off, would resume here.
            window.slide(lease, self._whole_pages(length - 1))
        for group in self.states:
            if not group.lazy:
                lease.mark_written([group.index], length)
            group.commit(lease, tokens, self._whole_pages(length))
        self._rewind_draft(lease)
        self.cache.announce(lease, tokens)

    def prepare_to_receive(self, lease: Lease, end: int) -> bool:
        """Make room for what a peer sends so that the lease can resume at page `end`: KV, last windows, and states."""
        for window in self._windows:
            window.slide(lease, end)
        if not (self.extend([(lease, end * self.page_size)]) and all(group.available for group in self.states)):
            return False
        for group in self.states:
            self.cache.make_room(group)
            group.add_snapshot(lease, end)
        return True

    def can_resume(self, lease: Lease, page: int) -> bool:
        """Whether the lease has all that rows from this page on need, if a peer's pages have arrived up to there."""
        return all(group.lazy or group.can_resume(lease, page) for group in self.groups)

    def mark_received(self, lease: Lease, start: int, end: int) -> None:
        """Note for the lazy groups that a peer has sent these tokens' pages."""
        for paged in self._paged:
            # If a lazy group has a gap before the new pages, its model reads on from the gap.
            if paged.lazy and lease.written([paged.index]) == start:
                lease.mark_written([paged.index], end)
        for group in self.states:
            if group.lazy and end in lease.states[group.index].snapshots:
                lease.mark_written([group.index], end)

    def stop(self, lease: Lease) -> None:
        """Free the live states of a lease that stays open only for a peer to fetch from."""
        for group in self.states:
            group.release_live(lease)

    def close(self, lease: Lease) -> None:
        for group in self.groups:
            group.close(lease)
        if lease.shared:
            self.cache.prune(lease.shared[-1])
        lease.shared.clear()
        lease.length = 0

    def audit(self, leases: Iterable[Lease]) -> None:
        """Check that every page of every group has exactly one owner, and that locks match their holders."""
        nodes = list(self.cache.tree)
        leases = list(leases)
        for group in self.groups:
            group.audit(nodes, leases)

    def _whole_pages(self, tokens: int) -> int:
        return self.keys.whole_pages(tokens, self.page_size)

    def _rewind_draft(self, lease: Lease) -> None:
        """Keep a lazy draft's state from being ahead of its KV, which may be another request's unwritten pages."""
        for group in self.states:
            if group.lazy:
                written = lease.written(other.index for other in self.groups if other.lazy)
                if written < lease.written([group.index]):
                    group.rewind(lease, min(written // self.page_size, len(lease.shared)))
