"""The front end's life: load, serve, drain, exit."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import replace
from functools import partial

import uvicorn

from tercel.core.errors import TercelError
from tercel.engine.process import EngineProcess
from tercel.server import open_files
from tercel.server.activity import INTERVAL_SECONDS
from tercel.server.app import App
from tercel.server.config import ServerConfig
from tercel.server.connections import BusyMiddleware, ConnectionLimits, LimitedProtocol
from tercel.server.engine_client import EngineClient, ProcessClient
from tercel.server.logs import LogGuard, guard_log
from tercel.server.middleware import with_middleware
from tercel.server.routes import ROUTES
from tercel.server.service import Service
from tercel.server.startup_log import log_settings

logger = logging.getLogger("tercel")

_SECONDS_TO_REPORT_DEATH = 3  # health says 503 for this long; then the exit lets a supervisor start a new server
_SECONDS_TO_FLUSH = 5
_GIL_SWITCH_SECONDS = 0.0005  # while a thread parses a body, the event loop waits this long to get the GIL back


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no handlers. Uvicorn's would close the port at once, and load balancers should see a 503 first."""
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio has one setting for the backlog and for how many connections it accepts at once. It was given the
        # small number, so restore the large backlog.
        for listener in sockets or ():
            listener.listen(open_files.BACKLOG)


def serve(listener: socket.socket, process: EngineProcess, config: ServerConfig) -> None:
    app = App(ROUTES)
    asyncio.run(serve_app(listener, app, config, _run_engine(process, app, config, url_of(listener))))


async def serve_app(
    listener: socket.socket, app: App, config: ServerConfig, work: Coroutine[None, None, None], is_router: bool = False
) -> None:
    """Serve HTTP until `work` fails, or until a signal comes and open requests drain. `work` sets `app.service`."""
    signalled = watch_signals()
    log_guard = guard_log()
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    limits = ConnectionLimits(open_files.max_connections(is_router), config.client_timeout)
    settings = uvicorn.Config(
        BusyMiddleware(with_middleware(app, config), app, open_files.max_http_requests(is_router)),
        http=partial(LimitedProtocol, limits),  # type: ignore[arg-type]  # uvicorn only calls it
        backlog=open_files.ACCEPTED_AT_ONCE,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        log_config=None,
        log_level=max(logging.WARNING, logging.getLogger().level),
        access_log=False,
        timeout_keep_alive=75,  # longer than clients keep idle connections, so that they never reuse a closed one
        timeout_graceful_shutdown=_SECONDS_TO_FLUSH,
    )
    http = _HttpServer(settings)
    serving = asyncio.create_task(http.serve([listener]))
    running = asyncio.create_task(work)
    reporting = asyncio.create_task(
        report_periodically(log_guard, lambda: app.service.engine_client if app.service else None)
    )
    try:
        await asyncio.wait([running, asyncio.create_task(signalled.wait())], return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            running.result()
        signalled.clear()
        if app.service is not None:
            await app.service.engine_client.drain(give_up=signalled)
    finally:
        running.cancel()
        reporting.cancel()
        http.should_exit = True
        await serving
        log_guard.summarise()
    logger.info("Stopped")


def watch_signals() -> asyncio.Event:
    """An event that SIGINT and SIGTERM set."""
    signalled = asyncio.Event()

    def on_signal(number: signal.Signals) -> None:
        logger.info("Stopping on %s", number.name)
        signalled.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    return signalled


async def report_periodically(log_guard: LogGuard, loaded_client: Callable[[], EngineClient | None]) -> None:
    while True:
        await asyncio.sleep(INTERVAL_SECONDS)
        log_guard.summarise()
        if (engine_client := loaded_client()) is not None:
            engine_client.activity.report()


async def _run_engine(process: EngineProcess, app: App, config: ServerConfig, url: str) -> None:
    """Wait for the model to load, and then serve it until the engine fails."""
    logger.info("Listening at %s while the model loads", url)
    engine_client = await ProcessClient.connect(process, config)
    service = Service(engine_client, engine_client.info, _with_queue_that_fits(config, engine_client.capacity))
    app.service = service
    gc.freeze()  # later collections, which stall every stream, need not scan the objects made at start-up
    log_settings(service)
    logger.info("Ready at %s: %s", url, service.model.name)
    cause = await engine_client.run(service.metrics.observe_load)
    logger.error("%s; exiting in %d seconds", cause, _SECONDS_TO_REPORT_DEATH)
    await asyncio.sleep(_SECONDS_TO_REPORT_DEATH)
    raise TercelError(cause)


def _with_queue_that_fits(config: ServerConfig, capacity: int) -> ServerConfig:
    """The config, with --max-queued-requests lowered to what the limit on open files allows, for /server_info."""
    most = open_files.max_open_requests(is_router=False)
    if capacity <= most:
        return config
    logger.warning("The limit on open files (ulimit -n) has room for %d open requests, not %d", most, capacity)
    return replace(config, max_queued_requests=max(config.max_queued_requests - (capacity - most), 0))


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
