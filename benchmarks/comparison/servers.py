"""Starts and stops the servers under test."""

import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from tercel.core.errors import TercelError

from .setup import Setup

_START_SECONDS = 600
_QUIET_SHARE = 0.05  # of one core


@dataclass(slots=True)
class Server:
    url: str
    process: psutil.Popen

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes())

    def peak_bytes(self) -> int:
        """Add up each process's highest resident size, mapped files included. Linux only."""
        reports = [Path(f"/proc/{process.pid}/status").read_text() for process in self.processes()]
        return sum(int(report.partition("VmHWM:")[2].split()[0]) * 1024 for report in reports)


def run_benchmark(main: Callable[[], object]) -> None:
    """Run a script that starts servers. SIGTERM stops them too, and an expected error is one line."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        main()
    except TercelError as error:
        sys.exit(f"error: {error}")


def tercel_command(setup: Setup, model: str, fmt: str, draft: str | None) -> list[str]:
    """Return the command that starts Tercel. Without a draft, speculation is off."""
    if fmt == "Q4_K_M":
        weights = [str(setup.gguf(model, fmt))]
    else:
        weights = [model, "--dtype", "bfloat16"] if fmt == "bf16" else [model, "--quantization", fmt]
    command = [sys.executable, "-m", "tercel", "serve", *weights, "--threads", str(setup.backend.threads)]
    command += ["--speculative-draft-model-path", draft] if draft else ["--speculative-algorithm", "NONE"]
    return [*command, "--disable-radix-cache"]


@contextmanager
def running(command: Sequence[str]) -> Iterator[Server]:
    """Start a server on a free port, wait until it is healthy, and stop it after the block."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile("w+", errors="replace") as log, httpx.Client(trust_env=False) as http:
        process = psutil.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=log)
        try:
            server = Server(f"http://127.0.0.1:{port}", process)
            deadline = time.monotonic() + _START_SECONDS
            while not _is_healthy(http, server):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise TercelError(f"{' '.join(command)} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.05)
            yield server
        finally:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
                _, alive = psutil.wait_procs([process], timeout=30)
                if alive:
                    process.kill()


@contextmanager
def all_running(commands: Mapping[str, Sequence[str]]) -> Iterator[dict[str, Server]]:
    """Start the servers one after another, because Tercel times its own kernels as it starts."""
    with ExitStack() as stack:
        yield {name: stack.enter_context(running(command)) for name, command in commands.items()}


def check_quiet(servers: Mapping[str, Server], seconds: float = 0.5) -> None:
    """Raise if an idle server uses the CPU, because that would slow the server under test."""
    time.sleep(0.1)
    before = {name: server.cpu_seconds() for name, server in servers.items()}
    time.sleep(seconds)
    for name, server in servers.items():
        share = (server.cpu_seconds() - before[name]) / seconds
        if share > _QUIET_SHARE:
            raise TercelError(f"{name} uses {share:.0%} of a core while idle, which spoils the comparison")


def foreign_cpu_seconds() -> float:
    """Read a counter of the CPU time that went to neither this script nor its servers."""
    machine = psutil.cpu_times()
    script = psutil.Process()
    busy = machine.user + machine.nice + machine.system
    own = sum(sum(process.cpu_times()[:4]) for process in [script, *script.children(recursive=True)])
    return float(busy - own)


def _is_healthy(http: httpx.Client, server: Server) -> bool:
    try:
        return http.get(f"{server.url}/health").is_success
    except httpx.TransportError:
        return False
