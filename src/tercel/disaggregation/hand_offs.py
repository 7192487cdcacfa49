"""The two states that disaggregation adds: pages that wait to be collected, and a sequence that fetches them."""

import hashlib
import json
import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from tercel.cache.pool import Lease, PagePool
from tercel.core.errors import LoadError
from tercel.core.hand_off import HandOff
from tercel.core.info import EngineInfo
from tercel.core.request import Request
from tercel.disaggregation.base import Pages, Transfer, Transport
from tercel.disaggregation.tcp import TcpTransport
from tercel.drafting.model_drafter import ModelDrafter
from tercel.models.base import Model
from tercel.scheduling.scheduler import Scheduler
from tercel.scheduling.sequence import SequenceState

logger = logging.getLogger("tercel")


@dataclass(slots=True)
class _Fetch:
    seq: SequenceState
    transfer: Transfer
    pool: PagePool

    def end(self) -> None:
        """What has arrived counts as computed, like a cache hit, and the sequence computes the rest."""
        seq = self.seq
        lease = self.seq.lease
        seq.fetch = None
        seq.transferred_tokens = self.transfer.stop() * self.pool.page_size
        lease.adopt_draft()
        if lease.draft_length == seq.computed:  # else the draft has a gap to read first, and reads on from there
            lease.draft_length += seq.transferred_tokens
        seq.computed += seq.transferred_tokens
        self.pool.commit(lease, seq.tokens, seq.computed)


class HandOffs:
    def __init__(
        self, info: EngineInfo, scheduler: Scheduler, models: Sequence[Model], drafter: ModelDrafter | None
    ) -> None:
        config = info.config
        self._pairing = info.pairing
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._drafter = drafter
        self.transport: Transport = TcpTransport(Pages(models, config.page_size), config.disaggregation_timeout)
        self._offers: dict[Lease, Transfer] = {}
        self._fetches: list[_Fetch] = []
        scheduler.on_first_admission = self._fetch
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

    def conclude(self, seq: SequenceState, completed: bool) -> HandOff | None:
        """Call this as a sequence ends, while it has its lease."""
        request = seq.request
        pool = self._pool
        if request.hand_off and seq.cached_tokens is None:  # it was never admitted: spare the peer its deadline
            self._start_fetch(request.hand_off, request, 0, [])
        count = pool.keys.whole_pages(len(request.prompt), pool.page_size)
        if not (request.prefill_only and completed and count):
            return None
        if self._drafter:
            self._drafter.complete_kv(seq)
        hand_off = HandOff(*self.address, secrets.token_hex(16), count, self._pairing)
        lease = self._scheduler.park(seq)
        self._offers[lease] = self.transport.offer(self._key(hand_off, request), lease.pages[:count])
        return hand_off

    def collect(self) -> None:
        """Act on the transfers that have ended."""
        for lease, transfer in [entry for entry in self._offers.items() if entry[1].done]:
            if transfer.failure:
                logger.warning("A hand-off was not collected whole: %s", transfer.failure)
            del self._offers[lease]
            self._scheduler.unpark(lease)
        for fetch in self._fetches:
            if fetch.seq.fetch and fetch.transfer.done:
                fetch.end()
                if fetch.transfer.failure:
                    logger.warning("A prompt's KV did not arrive whole, and is recomputed: %s", fetch.transfer.failure)
        self._fetches = [fetch for fetch in self._fetches if fetch.seq.fetch]

    def _fetch(self, seq: SequenceState) -> None:
        """The sequence has been admitted, so its pages are reserved, and no running request loses any."""
        hand_off = seq.request.hand_off
        lease = seq.lease
        pool = self._pool
        if hand_off is None:
            return
        first = len(lease.pages)
        end = min(hand_off.pages, pool.keys.whole_pages(seq.reusable, pool.page_size))
        if first < end and pool.extend([(lease, end * pool.page_size)]):
            seq.fetch = fetch = _Fetch(seq, self._start_fetch(hand_off, seq.request, first, lease.pages[first:]), pool)
            self._fetches.append(fetch)
        else:
            self._start_fetch(hand_off, seq.request, 0, [])

    def _start_fetch(self, hand_off: HandOff, request: Request, first: int, pages: Sequence[int]) -> Transfer:
        return self.transport.fetch((hand_off.host, hand_off.port), self._key(hand_off, request), first, pages)

    def _key(self, hand_off: HandOff, request: Request) -> bytes:
        """Each side hashes its own prompt and pairing, so the secret opens only pages that are right for both."""
        tokens = self._pool.keys.page_key(request.prompt, 0, hand_off.pages * self._pool.page_size)
        parts = hand_off.secret, self._pairing, request.cache_salt, tokens
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).digest()
