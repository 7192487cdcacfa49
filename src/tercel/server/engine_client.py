"""The front end's view of the engine process: admission, liveness and draining."""

import asyncio
import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable
from typing import Self

import msgspec
import zmq.asyncio

from tercel.core.collector import collector_paused
from tercel.core.errors import LoadError
from tercel.core.info import EngineInfo
from tercel.core.messages import Update
from tercel.core.output import Load
from tercel.core.request import Request
from tercel.engine.process import EngineProcess, Started
from tercel.engine.tracker import EngineUnavailable, Listener, RequestTracker
from tercel.server.activity import ActivityLog
from tercel.server.config import ServerConfig
from tercel.server.watchdog import Watchdog

logger = logging.getLogger("tercel")

UNHEALTHY_AFTER_SECONDS = 30.0
_SECONDS_TO_SAVE = 10


class EngineClient:
    """Admits requests to an engine process or a fleet, and drains them at shutdown."""

    def __init__(self, config: ServerConfig, tracker: RequestTracker, capacity: int) -> None:
        self.tracker = tracker
        self.capacity = capacity  # the most open requests
        self.activity = ActivityLog(tracker)
        self._config = config
        self._draining = False

    @property
    def stalled_seconds(self) -> float:
        """How long the engine has shown no sign of life."""
        return 0.0

    @property
    def refusal(self) -> str | None:
        """Why new requests are refused now, or None if they are accepted."""
        return self.tracker.failure or ("the server is shutting down" if self._draining else None)

    @property
    def healthy(self) -> bool:
        return self.refusal is None and self.stalled_seconds < UNHEALTHY_AFTER_SECONDS

    def submit(self, requests: list[Request], listener: Listener) -> None:
        self.check_room(len(requests))
        self.tracker.submit(requests, listener)
        self.activity.new_requests += len(requests)

    def check_room(self, count: int) -> None:
        """Raise `EngineUnavailable` unless this many more requests would be admitted."""
        if self.refusal is not None:
            raise EngineUnavailable(self.refusal)
        if len(self.tracker) + count > self.capacity:
            raise EngineUnavailable("the request queue is full (--max-queued-requests); try again later")

    async def flush_cache(self) -> bool:
        outcome: asyncio.Queue[bool] = asyncio.Queue()
        self.tracker.flush_cache(outcome.put_nowait)
        return await outcome.get()

    async def drain(self, give_up: asyncio.Event) -> None:
        """Refuse new requests, and wait for the open ones until --drain-timeout or `give_up`."""
        self._draining = True
        if len(self.tracker):
            logger.info("Finishing %d open requests; signal again to stop at once", len(self.tracker))
        if not await _wait_while(lambda: len(self.tracker) > 0, self._config.drain_timeout, give_up):
            cause = "after a second signal" if give_up.is_set() else "at --drain-timeout"
            logger.warning("Ending %d unfinished requests %s", len(self.tracker), cause)


class ProcessClient(EngineClient):
    """The client of an engine in a child process. `connect` makes one."""

    def __init__(self, watcher: "_ProcessWatcher", config: ServerConfig, info: EngineInfo, load: Load) -> None:
        capacity = info.config.max_running_requests + config.max_queued_requests
        super().__init__(config, RequestTracker(watcher.process.send, load), capacity)
        self.info = info
        self._process = watcher.process
        self._watcher = watcher
        self._watchdog = Watchdog(watcher.process, info.config.device)

    @property
    def stalled_seconds(self) -> float:
        return self._watchdog.stalled_seconds

    @classmethod
    async def connect(cls, process: EngineProcess, config: ServerConfig) -> Self:
        """Wait until the engine has loaded its model. Raises `LoadError` if it cannot."""
        watcher = _ProcessWatcher(process)
        message = asyncio.ensure_future(watcher.updates.recv())
        await asyncio.wait([message, asyncio.create_task(watcher.death())], return_when=asyncio.FIRST_COMPLETED)
        if not message.done():
            raise LoadError(f"{await watcher.death()} while loading")
        started = msgspec.msgpack.decode(message.result(), type=Started)
        if started.engine is None:
            raise LoadError(started.error)
        info, load = started.engine
        return cls(watcher, config, info, load)

    async def run(self, observe: Callable[[Load], None]) -> str:
        """Deliver updates until the engine dies or hangs, and return the cause."""
        tasks = [asyncio.create_task(work) for work in (self._deliver(observe), self._watcher.death(), self._hang())]
        cause = "the server is shutting down"
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            cause = done.pop().result()
            return cause
        finally:
            for task in tasks:
                task.cancel()
            self._process.child.kill()
            self.tracker.fail(cause)

    async def drain(self, give_up: asyncio.Event) -> None:
        """Drain, then wait for the engine's last writes to --prompt-cache-dir, since it is killed afterwards."""
        await super().drain(give_up)
        if not self.tracker.still_saving():
            return
        logger.info("Saving the prompt cache")
        if not await _wait_while(self.tracker.still_saving, _SECONDS_TO_SAVE, give_up):
            logger.warning("Stopping before the last prompts were saved to --prompt-cache-dir")

    async def _deliver(self, observe: Callable[[Load], None]) -> str:
        decode = msgspec.msgpack.Decoder(Update).decode
        while True:
            message = await self._watcher.updates.recv()
            with collector_paused():
                update = decode(message)
            self._watchdog.note_update()
            self.tracker.deliver(update)
            observe(update.load)

    async def _hang(self) -> str:
        limit = self._config.watchdog_timeout
        await self._watchdog.wait_for_hang(limit)
        return f"the engine process did not answer for {limit:g} seconds (--watchdog-timeout)"


class _ProcessWatcher:
    """Makes an engine process's messages and its exit awaitable."""

    def __init__(self, process: EngineProcess) -> None:
        self.process = process
        self.updates = zmq.asyncio.Socket.from_socket(process.updates)
        self._exited = asyncio.Event()
        threading.Thread(target=self._wait_for_exit, args=(asyncio.get_running_loop(),), daemon=True).start()

    async def death(self) -> str:
        """Wait for the process to end, and say how it did."""
        await self._exited.wait()
        code = self.process.child.returncode
        if code >= 0:
            return f"the engine process exited with status {code}"
        hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
        return f"the engine process was ended by signal {-code} ({signal.strsignal(-code)}){hint}"

    def _wait_for_exit(self, event_loop: asyncio.AbstractEventLoop) -> None:
        self.process.child.wait()
        with contextlib.suppress(RuntimeError):  # at a normal exit the event loop closes first
            event_loop.call_soon_threadsafe(self._exited.set)


async def _wait_while(condition: Callable[[], bool], seconds: float, give_up: asyncio.Event) -> bool:
    """Wait until `condition` is false, and return True. Return False if `seconds` pass or `give_up` is set first."""
    deadline = time.monotonic() + seconds
    while condition():
        if time.monotonic() >= deadline or give_up.is_set():
            return False
        await asyncio.sleep(0.05)
    return True
