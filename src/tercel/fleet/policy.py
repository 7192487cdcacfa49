"""Which cache a request goes to. Costs are in tokens of prefill."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from tercel.core.output import Delta
from tercel.core.request import Request
from tercel.fleet.indexer import KvIndexer
from tercel.fleet.prefix_index import Layout, blocks_held, chain, local_hashes

_OWN_PREFILL_WEIGHT = 2  # prefill that a hit would save delays this request, and then those behind it
_COST_PER_REQUEST = 64  # of sharing steps with an open request
_TOKENS_PER_COST = 8  # an open request costs 1 more for so many tokens of its prompt, which its steps attend to
_COST_PER_QUEUED = 1024  # of waiting for a place among the running requests


@dataclass(eq=False, slots=True)
class WorkerCache:
    """What the router picks among: one data-parallel rank of a worker, and the load that the router has put on it."""

    url: str
    dp_rank: int  # within its worker
    indexer: KvIndexer
    max_running: int
    requests: int = 0
    prompt_tokens: int = 0
    prefill_tokens: int = 0
    # The blocks of open requests, which events may not have announced yet, and how many requests have each.
    arriving: dict[int, int] = field(default_factory=dict)
    last_turn: int = 0


class Reservation:
    """The load that a request puts on a cache, from the routing decision until `release`."""

    def __init__(self, cache: WorkerCache, prompt_tokens: int, held: int, overlap: int, hashes: Sequence[int]) -> None:
        self.cache = cache
        self.held = held  # tokens of the prompt that the cache has now
        self.overlap = overlap  # those, and the tokens that the cache's open requests will bring
        self._prompt_tokens = prompt_tokens
        self._prefill_tokens = prompt_tokens - overlap
        self._hashes = hashes
        cache.requests += 1
        cache.prompt_tokens += prompt_tokens
        cache.prefill_tokens += self._prefill_tokens
        for block in hashes:
            cache.arriving[block] = cache.arriving.get(block, 0) + 1

    def check_overlap(self, delta: Delta) -> None:
        """Compare the predicted overlap with the hit that the worker reports. KV events do not cover its disk."""
        self.cache.indexer.check(self.overlap, delta.cached_tokens - delta.disk_tokens)

    def end_prefill(self) -> None:
        self.cache.prefill_tokens -= self._prefill_tokens
        self._prefill_tokens = 0

    def release(self) -> None:
        """Remove the load. The request's blocks stay in `arriving` until now, as tokens may outrun the KV events."""
        self.end_prefill()
        self.cache.requests -= 1
        self.cache.prompt_tokens -= self._prompt_tokens
        for block in self._hashes:
            others = self.cache.arriving.pop(block) - 1
            if others:
                self.cache.arriving[block] = others


class Policy:
    def __init__(self, round_robin: bool = False) -> None:
        self._round_robin = round_robin
        self._turns = count(1)

    def reserve(self, request: Request, caches: Sequence[WorkerCache]) -> Reservation:
        """Put the request on the cheapest cache, and among equals on the one that has waited longest for a turn."""
        length = len(request.prompt)
        start = request.logprobs.prompt_start if request.logprobs else None
        reusable = request.prompt[: length - 1 if start is None else min(start, length - 1)]
        by_layout: dict[Layout, list[int]] = {}  # the prompt's hashes, deepest first
        offers = []
        if self._round_robin:
            caches = [min(caches, key=lambda cache: cache.last_turn)]
        for cache in caches:
            index = cache.indexer.index
            hashes = by_layout.get(index.layout)
            if hashes is None:
                hashes = chain(local_hashes(reusable, index.layout, request.cache_salt))[::-1]
                by_layout[index.layout] = hashes
            blocks = blocks_held(index.hashes, hashes)
            if blocks < len(hashes) and hashes[-blocks - 1] in cache.arriving:
                blocks = blocks_held(cache.arriving, hashes)
            overlap = blocks * index.layout.page_size
            cost = _OWN_PREFILL_WEIGHT * (length - overlap) + _load(cache)
            offers.append((cost, cache.last_turn, overlap, cache))
        _, _, overlap, cache = min(offers, key=lambda offer: offer[:2])
        cache.last_turn = next(self._turns)
        index = cache.indexer.index
        hashes = [] if cache.indexer.state == "no_events" else by_layout[index.layout]
        held = blocks_held(index.hashes, hashes) * index.layout.page_size
        return Reservation(cache, length, held, overlap, hashes)


def _load(cache: WorkerCache) -> int:
    decoding = _COST_PER_REQUEST * cache.requests + cache.prompt_tokens // _TOKENS_PER_COST
    return cache.prefill_tokens + decoding + _COST_PER_QUEUED * max(cache.requests + 1 - cache.max_running, 0)
