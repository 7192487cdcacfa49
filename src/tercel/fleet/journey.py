"""One sequence's way through the fleet: to the cheapest worker, and on to another if that one fails."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

from tercel.core.errors import RequestError
from tercel.core.output import Delta, Finish
from tercel.core.request import Request
from tercel.engine.tracker import EngineUnavailable
from tercel.fleet import upstream
from tercel.fleet.card import Card
from tercel.fleet.members import Fleet
from tercel.fleet.policy import Booking, Rank
from tercel.fleet.prefill import prefill
from tercel.fleet.worker import Worker

logger = logging.getLogger("tercel")

_MOST_ATTEMPTS = 4  # a request that kills its workers must not take the whole fleet


class Journey:
    """The seed is fixed here. So a second worker can run the request from its start, with penalties and grammar in the
    same state at every token, and the tokens that were delivered already are checked and dropped.

    A later choice of a prompt has its first choice as `leader`, and follows it to where the prompt is then cached.
    """

    def __init__(self, fleet: Fleet, model: str, request: Request, leader: "Journey | None") -> None:
        if request.sampling.sampling_seed is None:
            request = replace(request, sampling=replace(request.sampling, sampling_seed=secrets.randbits(63)))
        self.request = request
        self.booking: Booking | None = None  # the latest
        self.prefilled = asyncio.Event()  # or over
        self._fleet = fleet
        self._model = model
        self._leader = leader
        self._delivered: list[int] = []
        self._origin: Card | None = None  # of the worker that made the first delta
        self._cached_tokens = 0
        self._finished = False

    async def run(self, deliver: Callable[[Delta], None]) -> None:
        if self._leader:
            await self._leader.prefilled.wait()
        failures: dict[str, str] = {}
        while len(failures) < _MOST_ATTEMPTS and (ranks := self._candidates(failures)):
            if failures:
                self._fleet.retries["continued" if self._origin else "retried"] += 1
            booking = self.booking = self._fleet.policy.book(self.request, ranks)
            try:
                await self._attempt(self._fleet.workers[booking.rank.url], booking, deliver)
            except EngineUnavailable as error:
                failures[booking.rank.url] = str(error)
            finally:
                booking.release()
            if self._finished:
                return
        raise EngineUnavailable(self._explain(failures))

    def aborted(self) -> Delta:
        return Delta(self.request.rid, cached_tokens=self._cached_tokens, finish=Finish("abort"))

    def _candidates(self, failures: dict[str, str]) -> list[Rank]:
        ready = self._fleet.ready(self._model)
        request = self.request
        length = len(request.prompt) + (request.sampling.max_new_tokens or max(request.sampling.min_new_tokens, 1))
        if upstream.needs_relay(request):
            if ready and not failures and not any(card.fingerprint for _, card in ready):
                raise RequestError("a forced tool call, or a grammar after reasoning, needs a Tercel worker")
            ready = [(worker, card) for worker, card in ready if card.fingerprint]
        ranks = [
            rank
            for worker, card in ready
            if worker.url not in failures and (self._origin is None or card.can_continue(self._origin))
            if card.role != "prefill" and card.room >= length - (request.sampling.max_new_tokens == 0)
            for rank in worker.ranks
            if request.dp_rank in (None, rank.number)
        ]
        followed = self._leader and self._leader.booking
        return [followed.rank] if followed and followed.rank in ranks else ranks

    async def _attempt(self, worker: Worker, booking: Booking, deliver: Callable[[Delta], None]) -> None:
        card = worker.card
        position = 0
        is_first = True
        assert card is not None
        # The guard spans the prefill too: a worker that is removed meanwhile must stay within reach.
        async with worker.guard(), contextlib.aclosing(await self._open(worker, card, booking)) as stream:
            async for delta in stream:
                if is_first and not (delta.finish and delta.finish.reason == "abort"):
                    booking.end_prefill()
                    booking.rank.mirror.check(booking.overlap, delta.cached_tokens)
                is_first = False
                start = position
                position = position + len(delta.token_ids)
                if self._origin is None:
                    self._begin(card, delta)
                else:
                    self._drop_repeats(delta, start)
                self._delivered += delta.token_ids
                self._finished = delta.finish is not None
                if delta.token_ids or delta.text or delta.finish or delta.prompt_logprobs:
                    deliver(replace(delta, rid=self.request.rid, cached_tokens=self._cached_tokens))

    async def _open(self, worker: Worker, card: Card, booking: Booking) -> AsyncGenerator[Delta, None]:
        request = self.request
        leader = self._leader and self._leader.booking
        if card.role == "decode" and not (leader and leader.rank is booking.rank):
            request = replace(request, hand_off=await prefill(self._fleet, card, request, booking.held))
        return upstream.deltas(worker.http, card, booking.rank.number, request)

    def _begin(self, card: Card, first: Delta) -> None:
        self._origin = card
        self._cached_tokens = first.cached_tokens
        self.prefilled.set()
        sampling = self.request.sampling
        if sampling.max_new_tokens is None:  # the end of this worker's context, and no other's
            limit = max(card.room - len(self.request.prompt), sampling.min_new_tokens)
            self.request = replace(self.request, sampling=replace(sampling, max_new_tokens=limit))

    def _drop_repeats(self, delta: Delta, start: int) -> None:
        """`start` counts the tokens that this attempt made before the delta."""
        expected = self._delivered[start:] if delta.finish else self._delivered[start : start + len(delta.token_ids)]
        if not (count := len(expected)):
            return
        if delta.token_ids[:count] != expected and not (delta.finish and delta.finish.reason == "abort"):
            logger.error("Two workers with the same numerics fingerprint gave different tokens for one request")
            raise EngineUnavailable("it did not repeat the tokens that were already sent")
        del delta.token_ids[:count], delta.pieces[:count], delta.drafted[:count], delta.logprobs[:count]
        delta.prompt_logprobs = []

    def _explain(self, failures: dict[str, str]) -> str:
        if not failures:
            return "no worker that can take this request is ready"
        self._fleet.retries["failed"] += 1
        causes = "; ".join(f"{url}: {cause}" for url, cause in failures.items())
        if self._origin is None:
            return f"no worker took the request ({causes})"
        return f"the worker failed after {len(self._delivered)} tokens, and no other can continue exactly ({causes})"
