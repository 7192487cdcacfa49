"""The pool of KV pages and recurrent states: leases over all cache groups, and the prefix cache that they share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from tercel.cache.events import Journal
from tercel.cache.keys import KeyScheme
from tercel.cache.lease import Lease
from tercel.cache.pages import PageAllocator
from tercel.cache.prefix_cache import PrefixCache
from tercel.cache.radix import CachedPage
from tercel.cache.resume_points import Worth, resume_points
from tercel.cache.shape import PoolShape
from tercel.cache.snapshots import StateAllocator


class Reservation(NamedTuple):
    """The room that admission sets aside for a request."""

    lease: Lease
    expected_length: int
    run: int  # the most slots that one step adds


class Usage(NamedTuple):
    """The pool's tokens by state. The three counts add up to the pool's size."""

    free: int
    evictable: int
    held: int


class PoolWatcher(Protocol):
    """Is told when pages enter and leave the prefix cache, before their memory is reused."""

    def committed(self, lease: Lease, tokens: Sequence[int]) -> None: ...
    def closing(self, lease: Lease) -> None: ...
    def evicting(self, page: CachedPage) -> None: ...


class PagePool:
    """Opens, grows and closes leases in all cache groups together.

    `reuse` turns the prefix cache on. A `journal` is told of every change to that cache.
    """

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
        self._watcher: PoolWatcher | None = None

    def watch(self, watcher: PoolWatcher) -> None:
        self._watcher = watcher
        for group in self.groups:
            group.before_eviction = watcher.evicting

    def usage(self) -> Usage:
        """How the pool's tokens are used. The group that is closest to running out stands for the pool."""
        group = min((self.full, *self._windows, *self.states), key=lambda group: group.available / group.size)
        tokens = self.full.size * self.page_size
        free = tokens * group.free // group.size
        available = tokens * group.available // group.size
        return Usage(free, evictable=available - free, held=tokens - available)

    def pages_for(self, slots: int) -> int:
        return -(-slots // self.page_size)

    def whole_pages(self, tokens: int) -> int:
        return self.keys.whole_pages(tokens, self.page_size)

    def open(self, tokens: Sequence[int], usable: int, salt: str, generated: int = 0, hand_off: bool = False) -> Lease:
        """Open a lease that locks the longest prefix of the first `usable` tokens that every group can serve.

        The last `generated` tokens are output, as after a retraction. With `hand_off`, the lease will keep all that a
        decode worker needs to resume after the `usable` tokens.
        """
        pages = self.whole_pages(usable)
        path = self.cache.match(tokens, pages, salt)
        lease = Lease(len(self.groups), self.page_size, salt)
        hit = self.cache.resumable(path)
        lease.shared += path[:hit]
        lease.prompt_length = len(tokens) - generated
        lease.hand_off_page = pages if hand_off else 0
        if self.reuse and self.states:
            lease.resume_pages = resume_points(path, hit, usable, lease.prompt_length, self.whole_pages)
        elif self.reuse:
            lease.resume_pages = {len(path): Worth.FORK} if path and path[-1].children else {}
            lease.resume_pages[pages] = Worth.PROMPT_END
        lease.length = hit * self.page_size
        for group in self.groups:
            group.open(lease)
        self._rewind_draft(lease)
        return lease

    def spare_pages(self, reservations: Sequence[Reservation], closed: Sequence[Lease] = ()) -> list[int]:
        """What each group has left after these reservations, or would have if the leases in `closed` were closed."""
        return [
            group.available + group.held_only_by(closed) - sum(group.reserved(*entry) for entry in reservations)
            for group in self.groups
        ]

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
        page = self.whole_pages(tokens)
        lease.resume_pages[page] = max(lease.resume_pages.get(page, Worth.FORK), Worth.FORK)

    def plan_snapshots(self, runs: Sequence[tuple[Lease, int]]) -> None:
        """Allocate slots for a step's snapshots, the most valuable first. `runs` has each lease and its run's end."""
        for group in self.states:
            wanted = [(worth, lease, page) for lease, end in runs for page, worth in group.wanted(lease, end).items()]
            for worth, lease, page in sorted(wanted, key=lambda entry: -entry[0]):
                if group.has_room_for(worth):
                    self.cache.make_room(group)
                    group.add_snapshot(lease, page)

    def commit(self, lease: Lease, tokens: Sequence[int], length: int, trim: bool = True) -> None:
        """Record that the lease's first `length` slots are computed.

        Their whole pages enter the prefix cache. Pages that have left a window, and snapshots that the lease no longer
        needs, are released. `trim` also frees the slots after `length`.
        """
        if trim:
            kept = self.pages_for(length)
            for paged in self._paged:
                paged.truncate(lease, kept)
            lease.length = length
        if self.reuse:
            for _ in range(len(lease.shared), self.whole_pages(length)):
                self.cache.share(lease, tokens)
        for window in self._windows:
            # Keep the window at which the same tokens would resume if they were sent again, or handed off.
            window.slide(lease, self.whole_pages(length - 1))
        for group in self.states:
            if not group.lazy:
                lease.mark_written([group.index], length)
            group.commit(lease, tokens, self.whole_pages(length))
        self._rewind_draft(lease)
        self.cache.announce(lease, tokens)
        if self._watcher:
            self._watcher.committed(lease, tokens)

    def prepare_to_receive(self, lease: Lease, end: int, ends: Mapping[int, int]) -> bool:
        """Allocate the pages and snapshot slots that a `KVConnector` must fill for the lease to resume at page `end`.

        `ends` has the page at which each group's part ends. That is `end`, or less for a lazy group.
        Returns False if there is no room. The lease may have changed by then, and must be opened anew.
        """
        for window in self._windows:
            window.slide(lease, end)
        if not self.extend([(lease, end * self.page_size)]):
            return False
        for group in self.states:
            page = ends[group.index]
            if page > len(lease.shared) and not group.can_resume(lease, page):
                if not group.available:
                    return False
                self.cache.make_room(group)
                group.add_snapshot(lease, page)
        return True

    def can_resume(self, lease: Lease, page: int) -> bool:
        """Whether the lease can resume at this page, once a `KVConnector` has filled the pages before it."""
        return all(group.lazy or group.can_resume(lease, page) for group in self.groups)

    def mark_received(self, lease: Lease, ends: Mapping[int, int], arrived: int) -> None:
        """Note for the lazy groups that the pages before `arrived` are there. `ends` is as in `prepare_to_receive`."""
        first = len(lease.shared)
        for paged in self._paged:
            # If a lazy group has a gap before the new pages, its model reads on from the gap.
            if paged.lazy and lease.written([paged.index]) == first * self.page_size:
                lease.mark_written([paged.index], min(ends[paged.index], arrived) * self.page_size)
        for group in self.states:
            if group.lazy and first < ends[group.index] <= arrived:
                lease.mark_written([group.index], ends[group.index] * self.page_size)

    def stop(self, lease: Lease) -> None:
        """Free the live states of a lease that stays open only for a peer to fetch from."""
        for group in self.states:
            group.release_live(lease)

    def close(self, lease: Lease) -> None:
        for group in self.groups:
            group.close(lease)
        if self._watcher:
            self._watcher.closing(lease)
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

    def _rewind_draft(self, lease: Lease) -> None:
        """Rewind a lazy draft's recurrent state if it is ahead of the draft's KV.

        That happens when the lease shares pages that another request's draft has not written yet.
        """
        for group in self.states:
            if group.lazy:
                written = lease.written(other.index for other in self.groups if other.lazy)
                if written < lease.written([group.index]):
                    group.rewind(lease, min(written // self.page_size, len(lease.shared)))
