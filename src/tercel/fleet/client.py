"""The fleet in the place of an engine, so that the server's routes run over it unchanged."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial

from tercel.core.errors import TercelError
from tercel.core.messages import Command, Update
from tercel.core.output import Delta
from tercel.engine.tracker import EngineUnavailable, RequestTracker
from tercel.fleet.members import Fleet
from tercel.fleet.routed_request import RoutedRequest
from tercel.fleet.worker import Worker
from tercel.server.engine_client import EngineClient
from tercel.server.errors import failure_of

# Set for each HTTP request, to learn where its sequences go.
on_routed: ContextVar[Callable[[RoutedRequest], None]] = ContextVar("on_routed")


class FleetClient(EngineClient):
    """Runs requests on the workers of one model, so that a prompt never reaches a model with another tokenizer."""

    def __init__(self, fleet: Fleet, model: str) -> None:
        super().__init__(fleet.config, RequestTracker(self._execute, fleet.load()), capacity=0)  # see `set_limits`
        self.model = model
        self._fleet = fleet
        self._running: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()  # also of finished requests that still drain their connection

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

    def _execute(self, command: Command) -> None:
        first_choice = None
        for request in command.add:
            routed = RoutedRequest(self._fleet, self.model, request, first_choice if request.choice else None)
            if not request.choice:
                first_choice = routed
            task = asyncio.create_task(routed.run(self._deliver))
            self._running[request.rid] = task
            self._tasks.add(task)
            task.add_done_callback(partial(self._conclude, routed))
            on_routed.get()(routed)
        for rid in command.abort:
            self._running[rid].cancel()

    def _deliver(self, delta: Delta) -> None:
        if delta.finish:
            del self._running[delta.rid]
        self.tracker.deliver(Update(self.tracker.load, [delta], []))

    def _conclude(self, routed: RoutedRequest, task: asyncio.Task[None]) -> None:
        """After a request's task has ended: report its error or its abort, unless the request had finished."""
        routed.prefilled.set()
        self._tasks.discard(task)
        rid = routed.request.rid
        error = None if task.cancelled() else task.exception()
        if self._running.get(rid) is not task:
            return
        if isinstance(error, Exception):
            del self._running[rid]
            known = error if isinstance(error, TercelError) else EngineUnavailable(failure_of(error).message)
            self.tracker.reject(rid, known)
        else:
            self._deliver(routed.aborted())
