"""The fleet in the place of an engine, so that the server's routes run over it unchanged."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial

from tercel.core.errors import TercelError
from tercel.core.messages import Command, Update
from tercel.core.output import Delta
from tercel.engine.tracker import EngineUnavailable, RequestTracker
from tercel.fleet.journey import Journey
from tercel.fleet.members import Fleet
from tercel.fleet.worker import Worker
from tercel.server.engine_client import EngineClient
from tercel.server.wire import describe_error

# Set for each HTTP request, to learn where its sequences go.
on_departure: ContextVar[Callable[[Journey], None]] = ContextVar("on_departure")


class FleetClient(EngineClient):
    """For one model: a request that was tokenised for it reaches no worker of another."""

    def __init__(self, fleet: Fleet, model: str) -> None:
        super().__init__(fleet.config)
        self.model = model
        self.tracker = RequestTracker(self._obey, fleet.load())
        self.capacity = 0
        self._fleet = fleet
        self._running: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()  # also those that only read their connection to its end

    @property
    def refusal(self) -> str | None:
        can_decode = any(card.role != "prefill" for _, card in self._fleet.ready(self.model))
        return super().refusal or (None if can_decode else self._fleet.why_none())

    async def flush_cache(self) -> bool:
        async def flush(worker: Worker) -> bool:
            async with worker.guard():
                return (await worker.http.post("/flush_cache")).status_code == 200

        self.check_room(0)
        return all(await asyncio.gather(*(flush(worker) for worker, _ in self._fleet.ready(self.model))))

    def _obey(self, command: Command) -> None:
        leader = None
        for request in command.add:
            journey = Journey(self._fleet, self.model, request, leader if request.choice else None)
            leader = leader if request.choice else journey
            task = self._running[request.rid] = asyncio.create_task(journey.run(self._deliver))
            self._tasks.add(task)
            task.add_done_callback(partial(self._conclude, journey))
            on_departure.get()(journey)
        for rid in command.abort:
            self._running[rid].cancel()

    def _deliver(self, delta: Delta) -> None:
        if delta.finish:
            del self._running[delta.rid]
        self.tracker.deliver(Update(self.tracker.load, [delta], []))

    def _conclude(self, journey: Journey, task: asyncio.Task[None]) -> None:
        journey.prefilled.set()
        self._tasks.discard(task)
        rid = journey.request.rid
        error = None if task.cancelled() else task.exception()
        if self._running.get(rid) is not task:
            return
        if isinstance(error, Exception):
            del self._running[rid]
            known = error if isinstance(error, TercelError) else EngineUnavailable(describe_error(error)["message"])
            self.tracker.reject(rid, known)
        else:
            self._deliver(journey.aborted())
