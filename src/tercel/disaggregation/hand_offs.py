"""Hand-offs: a prefill worker offers a prompt's pages, and a decode worker fetches them into a sequence's lease."""

import hashlib
import json
import logging
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tercel.cache.lease import Lease
from tercel.cache.page_bytes import Page, Pages
from tercel.cache.pool import PagePool
from tercel.cache.store import CacheStore
from tercel.core.errors import LoadError
from tercel.core.hand_off import HandOff
from tercel.core.info import EngineInfo
from tercel.core.request import Request
from tercel.disaggregation.tcp import TcpTransport
from tercel.disaggregation.transport import Transfer, Transport
from tercel.scheduling.connector import accept_pages, start_over
from tercel.scheduling.sequence import SequenceState

logger = logging.getLogger("tercel")


@dataclass(slots=True)
class _Offer:
    rid: str
    transfer: Transfer


@dataclass(slots=True)
class _Fetch:
    seq: SequenceState
    transfer: Transfer
    pool: PagePool
    ends: dict[int, int]

    def end(self) -> None:
        seq = self.seq
        seq.fetch = None
        seq.transferred_tokens = accept_pages(seq, self.pool, self.ends, self.transfer.stop())


class HandOffs:
    """The `KVConnector` of a prefill or decode worker. `catch_up` writes what a sequence's lazy groups lack."""

    def __init__(
        self,
        info: EngineInfo,
        pool: PagePool,
        stores: Sequence[CacheStore],
        catch_up: Callable[[SequenceState], None],
    ) -> None:
        config = info.config
        self._pairing = info.pairing
        self._pool = pool
        self._pages = Pages(pool, stores)
        self._catch_up = catch_up
        self._offers: dict[Lease, _Offer] = {}
        self._fetches: list[_Fetch] = []
        self.transport: Transport = TcpTransport(self._pages, config.disaggregation_timeout)
        if config.disaggregation_mode == "prefill":
            host = config.disaggregation_host
            port = config.disaggregation_bootstrap_port
            try:
                self.address = self.transport.listen(host, port)
            except OSError as error:
                self.transport.close()
                raise LoadError(f"cannot listen for decode workers on {host} port {port}: {error}") from None

    @property
    def busy(self) -> bool:
        return bool(self._offers or self._fetches)

    @property
    def held_leases(self) -> list[Lease]:
        return list(self._offers)

    def fetch(self, seq: SequenceState) -> _Fetch | None:
        """Fetch the pages after the sequence's cache hit. Admission has reserved room for them."""
        hand_off = seq.request.hand_off
        if hand_off is None or seq.retractions:  # a hand-off can be fetched once
            return None
        pool = self._pool
        first = len(seq.lease.shared)
        end = min(hand_off.pages, pool.whole_pages(seq.reusable))
        if first < end:
            ends = dict.fromkeys(self._pages.groups, end)
            if pool.prepare_to_receive(seq.lease, end, ends):
                transfer = self._start_transfer(hand_off, seq.request, first, self._pages.of(seq.lease, end)[first:])
                self._fetches.append(_Fetch(seq, transfer, pool, ends))
                return self._fetches[-1]
            start_over(seq, pool)
        self._decline(hand_off, seq.request)
        return None

    def conclude(self, seq: SequenceState, completed: bool) -> HandOff | None:
        """Offer the pages of a completed prefill. Call this as any sequence ends, while it still has its lease."""
        request = seq.request
        if request.hand_off and seq.cached_tokens is None:  # it was never admitted
            self._decline(request.hand_off, request)
        count = self._pool.whole_pages(len(request.prompt))
        if not (request.prefill_only and completed and count):
            return None
        self._catch_up(seq)
        self._pool.commit(seq.lease, seq.tokens, seq.computed)  # caches a recurrent draft's snapshot
        hand_off = HandOff(*self.address, secrets.token_hex(16), count, self._pairing)
        # The pages outlive the sequence, which is left with an empty lease.
        lease = seq.lease
        self._pool.stop(lease)
        seq.lease = self._pool.open((), 0, lease.salt)
        transfer = self.transport.offer(self._key(hand_off, request), self._pages.of(lease, count))
        self._offers[lease] = _Offer(request.rid, transfer)
        return hand_off

    def withdraw(self, rid: str) -> None:
        """Free the pages that a request has left on offer, if any."""
        for lease, offer in list(self._offers.items()):
            if offer.rid == rid:
                offer.transfer.stop()
                self._release(lease)

    def collect(self) -> None:
        """Act on the transfers that have ended."""
        for lease, offer in list(self._offers.items()):
            if offer.transfer.done:
                if offer.transfer.failure:
                    logger.warning("A hand-off was not collected whole: %s", offer.transfer.failure)
                self._release(lease)
        for fetch in self._fetches:
            if fetch.seq.fetch is fetch and fetch.transfer.done:
                fetch.end()
                if fetch.transfer.failure:
                    logger.warning("A prompt's KV did not arrive whole, and is recomputed: %s", fetch.transfer.failure)
        self._fetches = [fetch for fetch in self._fetches if fetch.seq.fetch is fetch]

    def wait(self, seconds: float) -> None:
        self.transport.wait(seconds)

    def close(self) -> None:
        self.transport.close()

    def _release(self, lease: Lease) -> None:
        del self._offers[lease]
        self._pool.close(lease)

    def _decline(self, hand_off: HandOff, request: Request) -> None:
        """Fetch no pages, so that the prefill worker frees them before its deadline."""
        self._start_transfer(hand_off, request, 0, [])

    def _start_transfer(self, hand_off: HandOff, request: Request, first: int, pages: Sequence[Page]) -> Transfer:
        return self.transport.fetch((hand_off.host, hand_off.port), self._key(hand_off, request), first, pages)

    def _key(self, hand_off: HandOff, request: Request) -> bytes:
        """The offer's key. Each side hashes its own prompt and pairing, so keys match only if the pages suit both."""
        # The offered pages are keyed as one long page, which includes the extra token of a bigram key.
        tokens = self._pool.keys.page_key(request.prompt, 0, hand_off.pages * self._pool.page_size)
        parts = hand_off.secret, self._pairing, request.cache_salt, tokens
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).digest()
