"""`tercel serve --dp-size N`: N whole servers on loopback, which only their router has the key to."""

import asyncio
import contextlib
import json
import logging
import secrets
import socket
import subprocess
import sys
import time
from dataclasses import asdict, replace

import msgspec

from tercel.backends import gpu_environment
from tercel.backends.threads import thread_count
from tercel.backends.topology import on_own_cores
from tercel.core.children import exit_with_parent, start_child
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError, TercelError
from tercel.core.events_config import read_events_config
from tercel.engine.process import EngineProcess
from tercel.fleet.members import Fleet
from tercel.fleet.worker import Worker
from tercel.runner.device import choose_device
from tercel.server.config import ServerConfig
from tercel.server.launch import listen
from tercel.server.lifecycle import serve, url_of

logger = logging.getLogger("tercel")

_ANY_PORT = '{"publisher": "zmq", "endpoint": "tcp://127.0.0.1:0"}'
_POLL_SECONDS = 0.2
_SECONDS_TO_WRITE = 10


class Replicas:
    def __init__(self, engine: EngineConfig, front: ServerConfig, module: str) -> None:
        self.count = engine.dp_size
        self.api_key = secrets.token_hex(16)
        engine = choose_device(engine, progress=True)  # once, so that all replicas give the same bits
        shared = replace(
            engine,
            dp_size=1,
            threads=engine.threads or max(thread_count(None) // (self.count * engine.ranks), 1),
            mem_fraction_static=max(engine.mem_fraction_static / (1 if engine.device == "cuda" else self.count), 0.01),
        )
        events = engine.kv_events_config or _ANY_PORT
        self._engines = [replace(shared, kv_events_config=_for_rank(events, dp_rank)) for dp_rank in range(self.count)]
        self._server = ServerConfig(
            port=0,
            api_key=self.api_key,
            max_queued_requests=front.max_queued_requests,
            max_request_bytes=max(front.max_request_bytes, ServerConfig().max_request_bytes),  # token ids outgrow text
            watchdog_timeout=front.watchdog_timeout,
            drain_timeout=front.drain_timeout,  # a supervisor may signal every process
            log_level="warning" if front.log_level == "info" else front.log_level,
        )
        self._module = module
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._serving = False  # a replica has been restarted, so one that fails to start no longer ends the router

    async def supervise(self, fleet: Fleet) -> None:
        """Start the replicas, and restart any that exits. Raises if one cannot start at first, or once none is left."""
        await asyncio.gather(*(self._keep_alive(dp_rank, fleet) for dp_rank in range(self.count)))
        raise TercelError("every replica has exited, and none could start again")

    def close(self) -> None:
        if self._engines[0].prompt_cache_dir:
            self._let_finish_writing()
        for child in self._children.values():
            child.kill()  # its engine process ends with it
            child.communicate()

    def _let_finish_writing(self) -> None:
        """Stop the replicas gently, so that their last pages reach --prompt-cache-dir."""
        for child in self._children.values():
            child.terminate()
        deadline = time.monotonic() + _SECONDS_TO_WRITE
        with contextlib.suppress(subprocess.TimeoutExpired):
            for child in self._children.values():
                child.wait(deadline - time.monotonic())

    async def _keep_alive(self, dp_rank: int, fleet: Fleet) -> None:
        while True:
            url = self._start(dp_rank)
            fleet.add(url)
            worker = fleet.workers[url]
            child = self._children[dp_rank]
            await self._wait_for_exit(child, worker)
            child.communicate()
            del self._children[dp_rank]
            if url in fleet.workers:
                fleet.remove(url)
            if worker.card is not None:
                logger.error("Replica %d exited with status %d; starting it again", dp_rank, child.returncode)
                self._serving = True
            elif self._serving:
                logger.error("Replica %d could not start again", dp_rank)
                return
            else:
                raise LoadError(f"replica {dp_rank} could not start")

    async def _wait_for_exit(self, child: "subprocess.Popen[bytes]", worker: Worker) -> None:
        """A replica ends itself if its engine hangs. One whose front end hangs is killed here."""
        unready_seconds = 0.0
        while child.poll() is None:
            await asyncio.sleep(_POLL_SECONDS)
            unready_seconds = unready_seconds + _POLL_SECONDS if worker.card and worker.problem else 0.0
            if unready_seconds > self._server.watchdog_timeout + self._server.drain_timeout:
                child.kill()

    def _start(self, dp_rank: int) -> str:
        with listen(self._server) as listener:
            gpus = self._engines[dp_rank].ranks
            environment = gpu_environment(dp_rank * gpus, gpus)
            child = start_child(
                self._module,
                str(listener.fileno()),
                env=environment,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # so that Ctrl-C leaves the router time to drain
            )
            self._children[dp_rank] = child
            assert child.stdin is not None
            # Not as arguments, where other users could read the key.
            settings = [asdict(self._engines[dp_rank]), asdict(self._server), dp_rank, self.count]
            child.stdin.write(json.dumps(settings).encode() + b"\n")
            child.stdin.flush()
            return url_of(listener)


def run_replica(child_module: str) -> None:
    """The main function of a replica's process. It serves on the inherited socket, and exits if the router dies."""
    flags, server, dp_rank, count = json.loads(sys.stdin.readline())
    engine = EngineConfig(**flags)
    config = ServerConfig(**server)
    logging.getLogger().setLevel(config.log_level.upper())
    exit_with_parent()
    assert engine.threads
    own_cores = on_own_cores(dp_rank, count, engine.threads * engine.ranks)
    with (
        contextlib.nullcontext() if engine.device == "cuda" else own_cores,
        contextlib.closing(EngineProcess(engine, child_module)) as process,
    ):
        serve(socket.socket(fileno=int(sys.argv[1])), process, config)


def _for_rank(text: str, dp_rank: int) -> str:
    config = read_events_config(text)
    return text if config is None else msgspec.json.encode(config.for_rank(dp_rank)).decode()
