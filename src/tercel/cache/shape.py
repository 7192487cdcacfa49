"""How many pages each cache group gets."""

from collections.abc import Sequence
from dataclasses import dataclass

from tercel.cache.groups import CacheGroup, CacheSpec
from tercel.core.config import EngineConfig
from tercel.core.step import MAX_TREE_NODES

# Beyond what the running requests need, a window group gets this share of a full group's pages, for the prefix cache.
_CACHED_SHARE = 0.25
# The radix tree is bounded by a group that keeps every token. A model whose layers all slide gets this empty one.
_NO_LAYERS = CacheGroup(CacheSpec(kv_heads=0, head_dim=0), layers=0)


@dataclass(frozen=True, slots=True)
class PoolShape:
    """The cache groups of an engine, the target's and then the draft's, each with its number of pages."""

    groups: tuple[CacheGroup, ...]
    pages: tuple[int, ...]
    page_size: int

    @classmethod
    def for_tokens(
        cls, tokens: int, groups: Sequence[CacheGroup], config: EngineConfig, window_tokens: int | None = None
    ) -> "PoolShape":
        """A pool whose running requests may have `tokens` tokens in all, or fewer if `window_tokens` is a limit."""
        if all(group.window or group.lazy for group in groups):
            groups = (*groups, _NO_LAYERS)
        full = tokens // config.page_size
        limit = full if window_tokens is None else window_tokens // config.page_size
        pages = (_window_pages(group.window, full, limit, config) if group.window else full for group in groups)
        return cls(tuple(groups), tuple(pages), config.page_size)

    @property
    def tokens(self) -> int:
        return max(self.pages) * self.page_size

    @property
    def bytes(self) -> int:
        sizes = zip(self.groups, self.pages, strict=True)
        return self.page_size * sum(group.bytes_per_token * pages for group, pages in sizes)


def most_pages_held(window: int, new_slots: int, page_size: int) -> int:
    """The most pages that a lease holds in a window group during a step that adds `new_slots`."""
    # The window is kept behind the last page edge from which the request could resume, which may be a page and two
    # tokens back: the last token is always computed again, and a bigram key needs one more.
    return -(-window // page_size) + -(-(new_slots + 2) // page_size) + 1


def _window_pages(window: int, full: int, limit: int, config: EngineConfig) -> int:
    """What the group can use, up to `limit`. One request's largest step always fits."""
    decoding = most_pages_held(window, MAX_TREE_NODES, config.page_size)
    prefilling = most_pages_held(window, config.chunk_size, config.page_size)
    useful = max(config.max_running_requests * decoding + prefilling, int(_CACHED_SHARE * full))
    return min(full, max(min(useful, limit), decoding, prefilling))
