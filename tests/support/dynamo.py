"""The real Dynamo frontend and `tercel dynamo` workers, with file discovery and every socket on loopback."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import httpx
import zmq
from huggingface_hub.constants import HF_HUB_CACHE

from tests.support.fleet import free_port
from tests.support.server import SMALL_MODEL, wait_for

MODEL_NAME = "tercel"  # the frontend serves no other name
_HOST_VARIABLES = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST")


@dataclass
class Member:
    """The frontend or a worker."""

    process: subprocess.Popen
    log_file: Path
    id: int | None = None  # a ready worker's, as in `nvext.worker_id`
    url: str | None = None  # a ready worker's /health and /metrics

    def log(self):
        return self.log_file.read_text()

    def wait_until(self, condition, what):
        def met():
            assert self.process.poll() is None, f"the process exited:\n{self.log()}"
            return condition()

        return wait_for(met, what, timeout=600)

    def wait_until_ready(self):
        ready = self.wait_until(lambda: re.search(r"Ready as worker (\d+).* (http://\S+)", self.log()), "a worker")
        self.id = int(ready[1])
        self.url = ready[2]
        return self


class Fleet:
    def __init__(self, stack, frontend_flags, env):
        self._stack = stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._env = {
            **{name: value for name, value in os.environ.items() if not name.startswith("DYN_")},
            **dict.fromkeys(_HOST_VARIABLES, "127.0.0.1"),
            "DYN_ZMQ_BROKER_URL": stack.enter_context(_broker()),
            "DYN_DISCOVERY_BACKEND": "file",
            "DYN_FILE_KV": str(self._folder / "store"),
            "HOME": str(self._folder),  # the frontend keeps copies of the model's files there
            "HF_HUB_CACHE": HF_HUB_CACHE,
            **env,
        }
        self.members = []
        self.workers = []
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.http = stack.enter_context(httpx.Client(base_url=self.url, timeout=300, trust_env=False))
        address = ("--http-host", "127.0.0.1", "--http-port", port)
        self.frontend = self.spawn("-m", "dynamo.frontend", *address, "--router-mode", "kv", *frontend_flags)

    def spawn(self, *arguments, env=None):
        log_file = self._folder / f"{len(self.members)}.log"
        with open(log_file, "w") as log:
            command = [sys.executable, *map(str, arguments)]
            process = subprocess.Popen(command, stdout=log, stderr=log, env=self._env | (env or {}))
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)  # a worker's engine process ends with it
        self.members.append(Member(process, log_file))
        return self.members[-1]

    def start_worker(self, *flags, model=SMALL_MODEL, env=None):
        """Start a worker without waiting for it, so that several can load together."""
        common = ("--served-model-name", MODEL_NAME, "--port", 0)
        return self.spawn("-m", "tercel", "dynamo", model, *common, *flags, env=env)

    def wait_for_model(self, name=MODEL_NAME):
        def listed():
            log = self.frontend.log()
            assert "materialization failed" not in log, log  # the frontend would retry for ever
            with contextlib.suppress(httpx.TransportError):
                return any(model["id"] == name for model in self.http.get("/v1/models").json()["data"])

        self.frontend.wait_until(listed, "the frontend to list the model")

    def cards(self):
        files = (path for path in (self._folder / "store/v1/mdc").rglob("*") if path.is_file())
        return [json.loads(path.read_text())["card_json"] for path in files]

    def metric(self, name, member=None):
        """The sum of a metric's series, at the frontend or at a worker."""
        lines = self.http.get(f"{member.url if member else ''}/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith((name + "{", name + " ")))

    def openai(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=300)


def with_end_token(model, folder):
    """A copy of a tiny model. The frontend loads none that lacks an end token."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / "generation_config.json").write_text('{"eos_token_id": 95}')
    (folder / "tokenizer_config.json").write_text("{}")
    return folder


@contextlib.contextmanager
def dynamo_fleet(*flags, workers=2, model=SMALL_MODEL, frontend_flags=(), env=None):
    """Yield a `Fleet` that serves MODEL_NAME with KV routing. `flags` go to every worker, `env` to every process."""
    with contextlib.ExitStack() as stack:
        fleet = Fleet(stack, frontend_flags, env or {})
        fleet.workers = [fleet.start_worker(*flags, model=model) for _ in range(workers)]
        for worker in fleet.workers:
            worker.wait_until_ready()
        if workers:
            fleet.wait_for_model()
        yield fleet


@contextlib.contextmanager
def _broker():
    """Yield the URL of a ZeroMQ proxy. Without one, each of Dynamo's event publishers listens on every interface."""
    context = zmq.Context()
    sockets = [context.socket(zmq.XSUB), context.socket(zmq.XPUB)]
    ports = [end.bind_to_random_port("tcp://127.0.0.1") for end in sockets]

    def forward():
        with contextlib.suppress(zmq.ContextTerminated):
            zmq.proxy(*sockets)
        for end in sockets:
            end.close(linger=0)

    threading.Thread(target=forward, daemon=True).start()
    try:
        yield "xsub=tcp://127.0.0.1:{},xpub=tcp://127.0.0.1:{}".format(*ports)
    finally:
        context.term()
