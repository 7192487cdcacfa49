"""One worker as the router sees it: its card, its caches, and whether it is alive."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from functools import cache

import httpx

from tercel.engine.tracker import EngineUnavailable
from tercel.fleet.card import Card, read_card
from tercel.fleet.config import RouterConfig
from tercel.fleet.indexer import KvIndexer
from tercel.fleet.policy import WorkerCache
from tercel.fleet.subscriber import KvSubscriber
from tercel.protocol.fields import Object
from tercel.server.logs import NEVER_HELD_BACK

logger = logging.getLogger("tercel")

_KEEP_ALIVE_SECONDS = 3  # SGLang closes an idle connection after 5
_LOGGED_SETTINGS = (  # of /server_info. The replicas of --dp-size do not log their own.
    *("version", "device", "instruction_set", "threads", "weight_format", "quantization"),
    *("speculative_algorithm", "speculative_draft_model_path", "max_total_num_tokens", "prompt_cache_dir"),
)
_tls_context = cache(httpx.create_ssl_context)  # slow to make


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
            timeout=httpx.Timeout(config.watchdog_timeout, read=None),  # a request may wait long for its turn
            limits=httpx.Limits(max_connections=None, keepalive_expiry=_KEEP_ALIVE_SECONDS),
            verify=_tls_context(),
            trust_env=False,
        )
        self._config = config
        self._on_change = on_change
        self._subscribers: list[asyncio.Task[None]] = []
        self._streams: set[asyncio.Timeout] = set()
        self._check_now = asyncio.Event()
        self._retired = False

    async def watch(self) -> None:
        """Check on the worker until it is retired and its last stream has ended."""
        try:
            while not self._retired or self._streams:
                self._check_now.clear()
                await self._check()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._check_now.wait(), self._config.health_check_interval_secs)
        finally:
            self._forget_caches()
            await self.http.aclose()

    def retire(self) -> None:
        self._retired = True
        self._check_now.set()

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
            self._check_now.set()
            raise EngineUnavailable(f"the connection failed: {_describe(error)}") from None

    async def _check(self) -> None:
        try:
            async with asyncio.timeout(self._config.watchdog_timeout):
                if (await self.http.get("/ready")).status_code == 503:  # its streams may still finish
                    self._report("it is starting, stopping or unhealthy")
                    return
                response = await self.http.get("/server_info")
            if response.status_code != 200:
                hint = "; see --worker-api-key" if response.status_code == 401 else ""
                self._report(f"its /server_info answers {response.status_code}{hint}")
                return
            self._accept(response.json())
        except (httpx.HTTPError, TimeoutError) as error:
            self._forget_caches()
            if isinstance(error, TimeoutError | httpx.TimeoutException):  # a dead worker's streams break by themselves
                while self._streams:
                    self._streams.pop().reschedule(0)
            self._report(f"it does not answer: {_describe(error)}")
        except ValueError as error:
            self._report(f"its /server_info cannot be read: {error}")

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


def _describe(error: Exception) -> str:
    return str(error) or type(error).__name__
