"""One sequence's way through the fleet: to the cheapest worker, and on to another if that one fails."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable
from dataclasses import replace

from tercel.core.errors import RequestError
from tercel.core.output import Delta, Finish
from tercel.core.request import Request
from tercel.engine.tracker import EngineUnavailable
from tercel.fleet import upstream
from tercel.fleet.card import Card
from tercel.fleet.members import Fleet
from tercel.fleet.os_errors import OutOfFiles
from tercel.fleet.policy import Reservation, WorkerCache
from tercel.fleet.prefill import prefill
from tercel.fleet.worker import Worker
from tercel.protocol.sglang.client import can_express
from tercel.server.logs import without_client_text

logger = logging.getLogger("tercel")

_MOST_ATTEMPTS = 4  # a request that kills its workers must not take down the whole fleet


class RoutedRequest:
    """Runs one sequence on a worker, and continues it on another after a failure.

    The seed is fixed here. So a second worker can run the request from its start, with penalties and grammar in the
    same state at every token. The tokens that were already delivered are checked and dropped.

    With `n` > 1, a prompt's later choices wait until its `first_choice` has been prefilled. They then go to the same
    worker, which has the prompt cached.
    """

    def __init__(self, fleet: Fleet, model: str, request: Request, first_choice: "RoutedRequest | None") -> None:
        if request.sampling.sampling_seed is None:
            request = replace(request, sampling=replace(request.sampling, sampling_seed=secrets.randbits(63)))
        self.request = request
        self.reservation: Reservation | None = None  # the latest
        self.prefilled = asyncio.Event()  # also set when the request ends without a token
        self._fleet = fleet
        self._model = model
        self._first_choice = first_choice
        self._delivered: list[int] = []
        self._origin: Card | None = None  # the card of the worker that made the first delta
        self._cached_tokens = 0
        self._disk_tokens = 0
        self._finished = False

    async def run(self, deliver: Callable[[Delta], None]) -> None:
        if self._first_choice:
            await self._first_choice.prefilled.wait()
        failures: dict[str, str] = {}  # by the worker's URL
        while len(failures) < _MOST_ATTEMPTS:
            caches = self._candidates(failures)
            if not caches:
                break
            reservation = self._fleet.policy.reserve(self.request, caches)
            self.reservation = reservation
            if failures:
                self._note_failover("continued" if self._origin else "retried", failures, reservation.cache.url)
            try:
                await self._attempt(self._fleet.workers[reservation.cache.url], reservation, deliver)
            except OutOfFiles:
                raise
            except EngineUnavailable as error:
                failures[reservation.cache.url] = str(error)
            finally:
                reservation.release()
            if self._finished:
                return
        if failures:
            self._note_failover("failed", failures, "no other worker")
        raise EngineUnavailable(self._explain(failures))

    def aborted(self) -> Delta:
        return self._as_own(Delta("", finish=Finish("abort")))

    def _as_own(self, delta: Delta) -> Delta:
        """The delta with the client's request id, and with the cache hit that the first worker reported."""
        return replace(delta, rid=self.request.rid, cached_tokens=self._cached_tokens, disk_tokens=self._disk_tokens)

    def _candidates(self, failures: dict[str, str]) -> list[WorkerCache]:
        """The caches that could run the request now, leaving out the workers that have failed it."""
        ready = self._fleet.ready(self._model)
        request = self.request
        output = request.sampling.required_room
        length = len(request.prompt) + output
        if not can_express(request):
            if ready and not failures and not any(card.fingerprint for _, card in ready):
                raise RequestError("a forced tool call, or a grammar after reasoning, needs a Tercel worker")
            ready = [(worker, card) for worker, card in ready if card.fingerprint]
        caches = [
            cache
            for worker, card in ready
            if worker.url not in failures and (self._origin is None or card.can_continue(self._origin))
            if card.role != "prefill" and card.room >= length
            for cache in worker.caches
            if request.dp_rank in (None, cache.dp_rank)
        ]
        followed = self._followed_cache()
        return [followed] if followed is not None and followed in caches else caches

    def _followed_cache(self) -> WorkerCache | None:
        """Where the prompt's first choice went, if this is a later choice."""
        reservation = self._first_choice.reservation if self._first_choice else None
        return reservation.cache if reservation else None

    async def _attempt(self, worker: Worker, reservation: Reservation, deliver: Callable[[Delta], None]) -> None:
        card = worker.card
        assert card is not None
        request = upstream.renamed(self.request)
        position = 0
        is_first = True
        # The guard spans the prefill too, so that this worker's HTTP client stays open if it is removed meanwhile.
        async with worker.guard():
            with contextlib.ExitStack() as hand_off_cleanup:
                if card.role == "decode" and self._followed_cache() is not reservation.cache:
                    request.hand_off = await prefill(self._fleet, card, request, reservation.held, hand_off_cleanup)
                stream = upstream.deltas(worker.http, card, reservation.cache.dp_rank, request)
                async with contextlib.aclosing(stream):
                    async for delta in stream:
                        if is_first and not (delta.finish and delta.finish.reason == "abort"):
                            hand_off_cleanup.pop_all()  # the decode worker has dealt with the hand-off
                            reservation.end_prefill()
                            reservation.check_overlap(delta)
                        is_first = False
                        start = position
                        position += len(delta.token_ids)
                        self._pass_on(card, delta, start, deliver)

    def _pass_on(self, card: Card, delta: Delta, start: int, deliver: Callable[[Delta], None]) -> None:
        """Deliver what is new in a delta. `start` is its place in the output."""
        if self._origin is None:
            self._begin(card, delta)
        else:
            self._drop_repeats(delta, start)
        self._delivered += delta.token_ids
        self._finished = delta.finish is not None
        if delta.token_ids or delta.text or delta.finish or delta.prompt_logprobs:
            deliver(self._as_own(delta))

    def _begin(self, card: Card, first: Delta) -> None:
        self._origin = card
        self._cached_tokens = first.cached_tokens
        self._disk_tokens = first.disk_tokens
        self.prefilled.set()
        sampling = self.request.sampling
        if sampling.max_new_tokens is None:  # after a failover, a worker with more room must stop where this one would
            limit = max(card.room - len(self.request.prompt), sampling.min_new_tokens)
            self.request = replace(self.request, sampling=replace(sampling, max_new_tokens=limit))

    def _drop_repeats(self, delta: Delta, start: int) -> None:
        """Check and remove the tokens that were already delivered."""
        expected = self._delivered[start:] if delta.finish else self._delivered[start : start + len(delta.token_ids)]
        count = len(expected)
        if not count:
            return
        if delta.token_ids[:count] != expected and not (delta.finish and delta.finish.reason == "abort"):
            logger.error("Two workers with the same numerics fingerprint gave different tokens for one request")
            raise EngineUnavailable("it did not repeat the tokens that were already sent")
        for column in (delta.token_ids, delta.pieces, delta.drafted, delta.logprobs):
            del column[:count]
        delta.prompt_logprobs = []

    def _note_failover(self, outcome: str, failures: dict[str, str], destination: str) -> None:
        self._fleet.retries[outcome] += 1
        url = next(reversed(failures))
        reason = without_client_text(failures[url])  # a worker's error may quote the request
        logger.warning("Failover from %s to %s after %d tokens: %s", url, destination, len(self._delivered), reason)

    def _explain(self, failures: dict[str, str]) -> str:
        if not failures:
            return "no worker that can take this request is ready"
        causes = "; ".join(f"{url}: {cause}" for url, cause in failures.items())
        if self._origin is None:
            return f"no worker took the request ({causes})"
        return f"the worker failed after {len(self._delivered)} tokens, and no other can continue exactly ({causes})"
