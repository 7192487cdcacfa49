"""One worker as the router sees it: its card, its caches, and whether it is alive."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable

import httpx

from tercel.core.output import Load
from tercel.engine.tracker import EngineUnavailable
from tercel.fleet.card import Card, Liveness, read_card
from tercel.fleet.config import RouterConfig
from tercel.fleet.connections import Connections
from tercel.fleet.indexer import KvIndexer
from tercel.fleet.os_errors import OutOfFiles, is_lack_of_files, is_unreachable
from tercel.fleet.policy import WorkerCache
from tercel.fleet.subscriber import KvSubscriber
from tercel.protocol.fields import Object, read_object
from tercel.server.logs import NEVER_HELD_BACK
from tercel.server.open_files import max_idle_connections

logger = logging.getLogger("tercel")

_TICKS_PER_TIMEOUT = 50
_NOT_READY = "it is starting, stopping or unhealthy"  # this does not end the worker's open streams
_LOGGED_SETTINGS = (  # keys of /server_info. The router logs them, because the replicas of --dp-size do not.
    *("version", "device", "instruction_set", "threads", "weight_format", "quantization"),
    *("speculative_algorithm", "speculative_draft_model_path", "max_total_num_tokens", "prompt_cache_dir"),
)


class Worker:
    def __init__(self, url: str, config: RouterConfig, on_change: Callable[[], None]) -> None:
        self.url = url
        self.card: Card | None = None  # the latest; it is kept while the worker is down
        self.server_info: Object = {}
        self.problem: str | None = "it has not answered yet"  # why it gets no requests
        self.caches: list[WorkerCache] = []
        self.http = httpx.AsyncClient(
            base_url=url,
            headers=config.worker_headers(),
            timeout=None,  # a request may wait long for its turn, and the checks notice a hang
            transport=Connections(max_idle_connections()),
            trust_env=False,
        )
        self._config = config
        self._on_change = on_change
        self._subscribers: list[asyncio.Task[None]] = []
        self._streams: set[asyncio.Timeout] = set()
        self._aborts: set[asyncio.Task[None]] = set()
        self._stalled_seconds: float | None = None  # of its engine, at the last check; None if it does not say
        self._last_reached = time.monotonic()  # when a check last got as far as its machine
        self._check_now = asyncio.Event()
        self._retired = False

    async def watch(self) -> None:
        """Check on the worker until it is retired and its last stream has ended."""
        try:
            while not self._retired or self._streams or self._aborts:
                self._check_now.clear()
                await self._check()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._check_now.wait(), self._seconds_to_next_check())
        finally:
            self._forget_caches()
            await self.http.aclose()

    def load(self) -> Load:
        """The sum over its ranks, at the last check. An SGLang worker reports none."""
        states = self.server_info.get("internal_states") or ()
        return Load.total([state["load"] for state in states if isinstance(state.get("load"), dict)])

    def retire(self) -> None:
        self._retired = True
        self._check_now.set()

    def abort_soon(self, rid: str) -> None:
        """Abort a request whose connection can no longer do so. Nobody waits for the outcome."""

        async def abort() -> None:
            with contextlib.suppress(httpx.HTTPError):
                await self.http.post("/abort_request", json={"rid": rid}, timeout=self._config.watchdog_timeout)

        if not self.http.is_closed:
            task = asyncio.create_task(abort())
            self._aborts.add(task)
            task.add_done_callback(self._aborts.discard)

    @contextlib.asynccontextmanager
    async def guard(self) -> AsyncIterator[None]:
        """Wrap a call to the worker. Raises `EngineUnavailable` if the connection breaks or the worker hangs."""
        try:
            async with asyncio.timeout(None) as stream:
                self._streams.add(stream)
                try:
                    yield
                finally:
                    self._streams.discard(stream)
        except TimeoutError:
            raise EngineUnavailable("it stopped answering") from None
        except httpx.HTTPError as error:
            if is_lack_of_files(error):
                raise OutOfFiles from None
            self._check_now.set()
            # In brackets, since the log drops what follows a colon.
            raise EngineUnavailable(f"the connection failed ({_describe(error)})") from None

    def _seconds_to_next_check(self) -> float:
        """The usual interval, or less if the worker's stalled engine will count as hung sooner than that."""
        interval = self._config.health_check_interval_secs
        left = self._config.watchdog_timeout - (self._stalled_seconds or 0.0)
        return min(interval, left) if left > 0 else interval

    async def _check(self) -> None:
        try:
            async with _timeout_in_ticks(self._config.watchdog_timeout):
                await self._ask()
        except (httpx.HTTPError, TimeoutError) as error:
            if is_lack_of_files(error):
                logger.warning("%s was not checked: %s", self.url, OutOfFiles())
                return
            self._forget_caches()
            self._report(f"it does not answer: {_describe(error)}")
            if is_unreachable(error):  # an unreachable machine resets no connection, so its streams would hang
                if time.monotonic() - self._last_reached >= self._config.watchdog_timeout:
                    self._end_streams()
                return
            if isinstance(error, TimeoutError):  # after any other error, a dead worker's streams break by themselves
                self._end_streams()
        except ValueError as error:
            self._report(f"its /server_info cannot be read: {error}")
        self._last_reached = time.monotonic()

    async def _ask(self) -> None:
        """Ask for /ready and /server_info, and act on the answers."""
        is_ready = (await self.http.get("/ready")).status_code != 503
        if not is_ready and self._stalled_seconds is None:  # it reports no stalls, so /server_info adds nothing
            self._report(_NOT_READY)
            return
        response = await self.http.get("/server_info")
        server_info = read_object("the body", response.json()) if response.status_code == 200 else {}
        self._stalled_seconds = Liveness.read(server_info).engine_stalled_seconds
        if (self._stalled_seconds or 0.0) >= self._config.watchdog_timeout:
            self._end_streams()
            self._report("its engine hangs (--watchdog-timeout)")
        elif not is_ready:
            self._report(_NOT_READY)
        elif response.status_code != 200:
            hint = "; see --worker-api-key" if response.status_code == 401 else ""
            self._report(f"its /server_info answers {response.status_code}{hint}")
        else:
            self._accept(server_info)

    def _end_streams(self) -> None:
        while self._streams:
            self._streams.pop().reschedule(0)

    def _accept(self, server_info: Object) -> None:
        """Take in a healthy worker's report. A new card means a restart, so its caches are indexed anew."""
        card = read_card(self.url, server_info)
        self.server_info = server_info
        if card == self.card and self.caches:
            self._report(None)
            return
        self._forget_caches()
        for dp_rank, source in enumerate(card.sources):
            name = self.url if len(card.sources) == 1 else f"{self.url} rank {dp_rank}"
            indexer = KvIndexer(name, card.layout, "syncing" if source else "no_events", card.recurrent)
            self.caches.append(WorkerCache(self.url, dp_rank, indexer, card.max_running))
            if source:
                subscriber = KvSubscriber(source, indexer, self._config.health_check_interval_secs)
                self._subscribers.append(asyncio.create_task(subscriber.run()))
        settings = ", ".join(f"{key} {server_info[key]}" for key in _LOGGED_SETTINGS if server_info.get(key))
        logger.info("%s serves %r with %s; %s", self.url, card.model, card.layout, settings)
        if not self._subscribers and self._config.policy != "round_robin":
            logger.warning("%s publishes no KV events (--kv-events-config), so it is picked by load alone", self.url)
        self.card = card
        self.problem = None
        self._on_change()

    def _report(self, problem: str | None) -> None:
        if problem != self.problem:
            level = logging.WARNING if problem and self.card else logging.INFO
            news = f"gets no requests: {problem}" if problem else "is ready again"
            logger.log(level, "%s %s", self.url, news, extra=NEVER_HELD_BACK)
            self.problem = problem
            self._on_change()

    def _forget_caches(self) -> None:
        for subscriber in self._subscribers:
            subscriber.cancel()
        self._subscribers = []
        self.caches = []


@contextlib.asynccontextmanager
async def _timeout_in_ticks(seconds: float) -> AsyncIterator[None]:
    """A timeout made of many short sleeps, so that time in which the router is overloaded or stopped hardly counts."""

    async def count() -> None:
        for _ in range(_TICKS_PER_TIMEOUT):
            await asyncio.sleep(seconds / _TICKS_PER_TIMEOUT)
        timeout.reschedule(0)

    async with asyncio.timeout(None) as timeout:
        counting = asyncio.create_task(count())
        try:
            yield
        finally:
            counting.cancel()


def _describe(error: Exception) -> str:
    return str(error) or type(error).__name__
