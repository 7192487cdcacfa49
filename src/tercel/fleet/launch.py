"""Runs the router: waits for workers, serves while it follows changes in the fleet, and drains."""

import asyncio
import contextlib
import gc
import logging
import socket
import time
from dataclasses import replace

from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError, TercelError
from tercel.fleet.app import FleetApp
from tercel.fleet.client import FleetClient
from tercel.fleet.config import RouterConfig
from tercel.fleet.members import Fleet
from tercel.fleet.replicas import Replicas
from tercel.fleet.service import load_service, set_limits
from tercel.server.config import ServerConfig
from tercel.server.launch import listen
from tercel.server.lifecycle import serve_app, url_of
from tercel.server.service import Service
from tercel.server.startup_log import describe_access, describe_chat

logger = logging.getLogger("tercel")


def launch_router(config: RouterConfig) -> None:
    """Route until told to stop. Raises `LoadError` if none of the listed workers is ready in time."""
    _set_log_level(config)
    with listen(config) as listener:
        asyncio.run(_route(listener, config, None))


def launch_replicas(engine: EngineConfig, config: RouterConfig, replica_module: str) -> None:
    """Start --dp-size servers, and route to them. Each runs `replica_module`, which must call `run_replica`."""
    _set_log_level(config)
    with listen(config) as listener, contextlib.closing(Replicas(engine, config, replica_module)) as replicas:
        config = replace(config, worker_api_key=replicas.api_key)
        # By default, the router moves a hung replica's streams well before the replica gives up and restarts.
        if config.watchdog_timeout == ServerConfig().watchdog_timeout:
            config.watchdog_timeout = RouterConfig().watchdog_timeout
        asyncio.run(_route(listener, config, replicas))


async def _route(listener: socket.socket, config: RouterConfig, replicas: Replicas | None) -> None:
    fleet = Fleet(config)
    url = url_of(listener)
    app = FleetApp(fleet)
    logger.info("Routing at %s", url)
    for worker in config.urls():
        fleet.add(worker)

    async def work() -> None:
        tasks = [asyncio.create_task(follow_fleet(fleet, app, url, replicas.count if replicas else 1))]
        if replicas:
            tasks.append(asyncio.create_task(replicas.supervise(fleet)))
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    await serve_app(listener, app, config, work(), is_router=True)


async def follow_fleet(fleet: Fleet, app: FleetApp, url: str, quorum: int) -> None:
    """Serve once `quorum` workers are ready, and from then on keep the model, the limits and the load up to date."""
    config = fleet.config
    engine_client = None
    deadline = time.monotonic() + config.worker_startup_timeout_secs
    while True:
        fleet.changed.clear()
        ready = fleet.ready(fleet.model)
        if len(ready) >= (1 if engine_client else quorum):
            worker, card = ready[0]
            service = app.service
            if engine_client is None or service is None or engine_client.model != card.model:
                engine_client = FleetClient(fleet, card.model)
                try:
                    service = await asyncio.to_thread(load_service, engine_client, config, worker.server_info)
                except TercelError as error:
                    hint = "--tokenizer-path, --chat-template and the parser flags override a worker's"
                    raise LoadError(f"cannot serve the model of {worker.url}: {error} ({hint})") from None
                gc.freeze()
            set_limits(service, [card for _, card in ready])
            engine_client.tracker.load = fleet.load()
            service.metrics.observe_load(engine_client.tracker.load)
            if app.service is not service:
                app.service = service
                _log_settings(service, config)
                logger.info("Ready at %s: %r; workers: %d", url, service.model.name, len(ready))
        elif engine_client is None and config.urls() and time.monotonic() > deadline:
            raise LoadError(f"{fleet.why_none()} after {config.worker_startup_timeout_secs:g} seconds")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(fleet.changed.wait(), config.health_check_interval_secs)


def _log_settings(service: Service, config: RouterConfig) -> None:
    info = service.info
    logger.info("Model: %s, with the tokenizer in %s", info.config.model_path, info.model_folder)
    logger.info(
        "Routing: %s, checks every %g s, a worker is hung after %g s",
        config.policy,
        config.health_check_interval_secs,
        config.watchdog_timeout,
    )
    logger.info("Limits: context length %d, open requests %d", info.context_length, service.engine_client.capacity)
    logger.info("Chat: %s", describe_chat(service))
    logger.info("Access: %s", describe_access(config))


def _set_log_level(config: RouterConfig) -> None:
    logging.getLogger().setLevel(config.log_level.upper())
    logging.getLogger("httpx").setLevel(logging.WARNING)  # httpx logs a line for every check of every worker
    logging.getLogger("httpx2").setLevel(logging.WARNING)  # the hub's client, which would log signed URLs
