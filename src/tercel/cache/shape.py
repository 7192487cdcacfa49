"""How many pages each cache group gets."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tercel.cache.groups import CacheGroup, CacheSpec
from tercel.core.config import EngineConfig
from tercel.core.step import MAX_TREE_NODES

# If the running requests need less, a window group still gets this share of a full group's pages, for the prefix cache.
_CACHED_SHARE = 0.25
# A running request has use for a live state, its latest snapshot and its next one.
_STATES_PER_REQUEST = 3
_TOKENS_PER_SNAPSHOT = 512  # the prefix cache gets a state for so many tokens of KV
_LEAST_STATES = 4
# The radix tree is bounded by a group that keeps every token. A model whose layers all slide gets this empty one.
_NO_LAYERS = CacheGroup(CacheSpec(kv_heads=0, head_dim=0), layers=0)


@dataclass(frozen=True, slots=True)
class PoolShape:
    """The cache groups of an engine, the target's and then the draft's, each with its number of pages or of states."""

    groups: tuple[CacheGroup, ...]
    pages: tuple[int, ...]
    page_size: int

    @classmethod
    def for_tokens(
        cls,
        tokens: int,
        groups: Sequence[CacheGroup],
        config: EngineConfig,
        window_tokens: int | None = None,
        state_bytes: float = math.inf,
    ) -> "PoolShape":
        """A pool whose full groups hold `tokens` tokens.

        `window_tokens` limits each window group. `state_bytes` limits the recurrent groups together, unless
        --max-mamba-cache-size sets their size.
        """
        if not any(group.keeps_every_token for group in groups):
            groups = (*groups, _NO_LAYERS)
        full = tokens // config.page_size
        limit = full if window_tokens is None else window_tokens // config.page_size

        def pages(group: CacheGroup) -> int:
            if group.recurrent:
                return config.max_mamba_cache_size or _states(tokens, groups, state_bytes, config)
            return _window_pages(group.window, full, limit, config) if group.window else full

        return cls(tuple(groups), tuple(map(pages, groups)), config.page_size)

    @property
    def tokens(self) -> int:
        return self.page_size * max(pages for group, pages in self._sizes() if not group.recurrent)

    @property
    def states(self) -> int:
        """The slots in each recurrent group, or 0 if there is none."""
        return max((pages for group, pages in self._sizes() if group.recurrent), default=0)

    @property
    def bytes(self) -> int:
        return sum(pages * group.bytes_per_page(self.page_size) for group, pages in self._sizes())

    def _sizes(self) -> Iterator[tuple[CacheGroup, int]]:
        return zip(self.groups, self.pages, strict=True)


def most_pages_held(window: int, new_slots: int, page_size: int) -> int:
    """The most pages that a lease holds in a window group during a step that adds `new_slots`."""
    # The window is kept behind the last page edge from which the request could resume, which may be a page and two
    # tokens back: the last token is always computed again, and a bigram key needs one more.
    return -(-window // page_size) + -(-(new_slots + 2) // page_size) + 1


def _window_pages(window: int, full: int, limit: int, config: EngineConfig) -> int:
    """The pages that a window group can use, up to `limit`, but enough for one request's largest step."""
    decoding = most_pages_held(window, MAX_TREE_NODES, config.page_size)
    prefilling = most_pages_held(window, config.chunk_size, config.page_size)
    useful = max(config.max_running_requests * decoding + prefilling, int(_CACHED_SHARE * full))
    return min(full, max(min(useful, limit), decoding, prefilling))


def _states(tokens: int, groups: Sequence[CacheGroup], budget: float, config: EngineConfig) -> int:
    """The slots that each recurrent group can use, within `budget` bytes for all of them."""
    useful = _STATES_PER_REQUEST * config.max_running_requests + tokens // _TOKENS_PER_SNAPSHOT
    affordable = budget / sum(group.bytes_per_state for group in groups)
    return max(int(min(useful, affordable)), _LEAST_STATES)
