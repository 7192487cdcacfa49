"""Which cache a request goes to. Costs are in tokens of prefill."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from tercel.core.request import Request
from tercel.fleet.index import Layout, blocks_held, chain, local_hashes
from tercel.fleet.mirror import Mirror

_OWN_PREFILL_WEIGHT = 2  # prefill that a hit would save delays this request, and then those behind it
_COST_PER_REQUEST = 64  # of sharing steps with an open request, plus...
_TOKENS_PER_COST = 8  # ...one for so many tokens of its prompt, which each of its steps attends to
_COST_PER_QUEUED = 1024  # of waiting for a place among the running requests


@dataclass(eq=False, slots=True)
class Rank:
    """One cache with its scheduler, and the work that this router has put on it."""

    url: str
    number: int  # among its worker's data-parallel ranks
    mirror: Mirror
    max_running: int
    requests: int = 0
    prompt_tokens: int = 0
    prefill_tokens: int = 0
    arriving: dict[int, int] = field(default_factory=dict)  # blocks in prefill, unannounced yet -> requests with them
    last_turn: int = 0


class Booking:
    """A request's weight on its rank, from the decision until `release`."""

    def __init__(self, rank: Rank, prompt_tokens: int, held: int, overlap: int, hashes: Sequence[int]) -> None:
        self.rank = rank
        self.held = held  # tokens of the prompt that its cache has now
        self.overlap = overlap  # and with those that its open requests will bring
        self._prompt_tokens = prompt_tokens
        self._prefill_tokens = prompt_tokens - overlap
        self._hashes = hashes
        rank.requests += 1
        rank.prompt_tokens += prompt_tokens
        rank.prefill_tokens += self._prefill_tokens
        for block in hashes:
            rank.arriving[block] = rank.arriving.get(block, 0) + 1

    def end_prefill(self) -> None:
        self.rank.prefill_tokens -= self._prefill_tokens
        self._prefill_tokens = 0

    def release(self) -> None:
        """The blocks count as arriving until now, because the first token may overtake the events."""
        self.end_prefill()
        self.rank.requests -= 1
        self.rank.prompt_tokens -= self._prompt_tokens
        for block in self._hashes:
            if others := self.rank.arriving.pop(block) - 1:
                self.rank.arriving[block] = others


class Policy:
    def __init__(self, round_robin: bool = False) -> None:
        self._round_robin = round_robin
        self._turns = count(1)

    def book(self, request: Request, ranks: Sequence[Rank]) -> Booking:
        """Take the cheapest rank, and among equals the one that has waited longest for a turn."""
        length = len(request.prompt)
        start = request.logprobs.prompt_start if request.logprobs else None
        reusable = request.prompt[: length - 1 if start is None else min(start, length - 1)]
        by_layout: dict[Layout, list[int]] = {}
        offers = []
        for rank in [min(ranks, key=lambda rank: rank.last_turn)] if self._round_robin else ranks:
            index = rank.mirror.index
            if (hashes := by_layout.get(index.layout)) is None:
                hashes = by_layout[index.layout] = chain(local_hashes(reusable, index.layout, request.cache_salt))[::-1]
            blocks = blocks_held(index.hashes, hashes)
            if blocks < len(hashes) and hashes[-blocks - 1] in rank.arriving:
                blocks = blocks_held(rank.arriving, hashes)
            overlap = blocks * index.layout.page_size
            offers.append((_OWN_PREFILL_WEIGHT * (length - overlap) + _load(rank), rank.last_turn, overlap, rank))
        _, _, overlap, rank = min(offers, key=lambda offer: offer[:2])
        rank.last_turn = next(self._turns)
        index = rank.mirror.index
        hashes = [] if rank.mirror.state == "no_events" else by_layout[index.layout]
        return Booking(rank, length, blocks_held(index.hashes, hashes) * index.layout.page_size, overlap, hashes)


def _load(rank: Rank) -> int:
    decoding = _COST_PER_REQUEST * rank.requests + rank.prompt_tokens // _TOKENS_PER_COST
    return rank.prefill_tokens + decoding + _COST_PER_QUEUED * max(rank.requests + 1 - rank.max_running, 0)
