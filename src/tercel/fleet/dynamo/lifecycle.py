"""The worker's life: load, register, serve, drain, leave.

This uses Dynamo's low-level API, because its `LLMEngine` ends a stream at the first finished choice, and has no
text mode.
"""

import asyncio
import contextlib
import gc
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import psutil
from dynamo.llm import KvEventPublisher, unregister_model
from dynamo.runtime import DistributedRuntime

from tercel.core.errors import LoadError, TercelError
from tercel.engine.process import EngineProcess
from tercel.fleet.dynamo.agreement import has_bigram_keys
from tercel.fleet.dynamo.card import ModelCard
from tercel.fleet.dynamo.config import DynamoConfig
from tercel.fleet.dynamo.handler import PROBE, Handler
from tercel.fleet.dynamo.listing import Listing
from tercel.fleet.dynamo.reports import forward_events, load_reporter
from tercel.server.config import ServerConfig
from tercel.server.engine_client import ProcessClient
from tercel.server.lifecycle import report_periodically, watch_signals
from tercel.server.logs import guard_log
from tercel.server.service import Service
from tercel.server.startup_log import log_engine_settings

logger = logging.getLogger("tercel")

_SECONDS_TO_LEAVE = 5


async def serve(process: EngineProcess, server: ServerConfig, config: DynamoConfig, role: str, folder: Path) -> None:
    event_loop = asyncio.get_running_loop()
    with _explained(f"cannot start Dynamo's runtime with {config.discovery_backend} discovery"):
        runtime = DistributedRuntime(event_loop, config.discovery_backend, config.request_plane)
    signalled = watch_signals()
    log_guard = guard_log()
    worker = _Worker(runtime, server, config, role)
    running = asyncio.create_task(worker.run(process, folder))
    reporting = asyncio.create_task(report_periodically(log_guard, lambda: worker.engine_client))
    try:
        await asyncio.wait([running, asyncio.create_task(signalled.wait())], return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            running.result()
        signalled.clear()
        await worker.drain(give_up=signalled)
    finally:
        running.cancel()  # fails the open requests in the way that makes the frontend migrate them
        reporting.cancel()
        await worker.leave()
        log_guard.summarise()
    logger.info("Stopped")


class _Worker:
    def __init__(
        self,
        runtime: DistributedRuntime,
        server: ServerConfig,
        config: DynamoConfig,
        role: str,
    ) -> None:
        self._runtime = runtime
        self.engine_client: ProcessClient | None = None  # once the model has loaded
        self._server = server
        self._config = config
        self._name = config.endpoint(role)
        self._endpoint = runtime.endpoint(self._name)
        self._listing = Listing(self._endpoint)
        partners = runtime.endpoint(config.endpoint("decode" if role == "prefill" else "prefill"))
        self._card = ModelCard(self._endpoint, config.use_engine_tokenizer, None if role == "null" else partners)
        self._event_publishers: list[KvEventPublisher] = []
        self._serving: asyncio.Future[None] | None = None

    async def run(self, process: EngineProcess, folder: Path) -> None:
        """Wait for the model, register, and serve. This ends only in an error."""
        endpoint = self._endpoint
        text_mode = self._config.use_engine_tokenizer
        url = _status_url()
        engine_client = await ProcessClient.connect(process, self._server)
        self.engine_client = engine_client
        info = engine_client.info
        service = Service(engine_client, info, self._server)
        log_engine_settings(info)
        with _explained("cannot register with Dynamo"):
            self._event_publishers = [] if text_mode else forward_events(endpoint, info)
            report = await load_reporter(endpoint, service)
            await self._card.register(service, bool(self._event_publishers), folder)
        endpoint.metrics.register_prometheus_expfmt_callback(lambda: service.metrics.render().decode())
        generate = Handler(service, text_mode).generate
        self._serving = asyncio.ensure_future(endpoint.serve_endpoint(generate, health_check_payload=PROBE))
        client = await endpoint.client()
        while endpoint.connection_id() not in client.instance_ids() and not self._serving.done():
            await asyncio.sleep(0.01)
        gc.freeze()
        if not self._serving.done():
            logger.info(
                "Ready as worker %d of %s: %s, speculation %s, enable_eagle %s; health and metrics at %s",
                endpoint.connection_id(),
                self._name,
                service.model.name,
                info.config.speculative_algorithm,
                str(has_bigram_keys(info)).lower(),
                url,
            )
        engine = asyncio.create_task(engine_client.run(report))
        listing = asyncio.create_task(self._listing.follow_health(engine_client))
        try:
            await asyncio.wait([engine, self._serving], return_when=asyncio.FIRST_COMPLETED)
            if engine.done():
                raise TercelError(engine.result())
            raise TercelError(f"Dynamo stopped serving this worker: {self._serving.exception() or 'see its log above'}")
        finally:
            engine.cancel()
            listing.cancel()

    async def drain(self, give_up: asyncio.Event) -> None:
        if self._serving is not None and self.engine_client is not None:
            await self._listing.end()
            await self.engine_client.drain(give_up)

    async def leave(self) -> None:
        """Withdraw the model card and stop. The frontend would apply a stale card's `enable_eagle` to later workers."""
        with contextlib.suppress(Exception):  # if discovery is out of reach, the card expires by itself
            async with asyncio.timeout(_SECONDS_TO_LEAVE):
                await unregister_model(self._endpoint)
        self._card.close()
        for publisher in self._event_publishers:
            publisher.shutdown()
        self._runtime.shutdown()
        if self._serving is not None:
            await asyncio.wait([self._serving], timeout=_SECONDS_TO_LEAVE)


def _status_url() -> str:
    """The URL of the runtime's health server. Dynamo does not report its port, but nothing else listens yet."""
    for connection in psutil.Process().net_connections("tcp"):
        if connection.status == psutil.CONN_LISTEN and connection.laddr:
            host, port = connection.laddr
            return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    host = os.environ["DYN_SYSTEM_HOST"]
    port_text = os.environ["DYN_SYSTEM_PORT"]
    raise LoadError(f"cannot listen on {host} port {port_text}; each worker on a machine needs its own --port")


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    """Turn the bare `Exception` that Dynamo's bindings raise into a `LoadError` that starts with `what`."""
    try:
        yield
    except TercelError:
        raise
    except Exception as error:
        raise LoadError(f"{what}: {str(error) or type(error).__name__}") from None
