"""The real front end and router, in this process, over an engine that says what a test tells it to.

No small model reasons or calls tools on demand, and no real engine stalls on demand.
"""

import asyncio
import contextlib
import json
import socket
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import httpx
import uvicorn

from tercel.core.config import EngineConfig
from tercel.core.info import EngineInfo
from tercel.core.messages import Update
from tercel.core.output import Delta, Finish, Load
from tercel.engine.tracker import RequestTracker
from tercel.fleet.app import FleetApp
from tercel.fleet.config import RouterConfig
from tercel.fleet.launch import follow_fleet
from tercel.fleet.members import Fleet
from tercel.server.app import App
from tercel.server.config import ServerConfig
from tercel.server.engine_client import EngineClient
from tercel.server.lifecycle import url_of
from tercel.server.middleware import with_middleware
from tercel.server.routes import ROUTES
from tercel.server.service import Service
from tercel.text.tokenizer import Tokenizer
from tests.support.server import wait_for
from tests.support.thinking_model import small_model_folder

# Like many real templates, it refuses a system message that is not the first.
TEMPLATE = """\
{% if tools %}Call these in <tool_call></tool_call>: {{ tools | tojson }}
{% endif %}
{% for message in messages %}
{% if message.role == "system" and not loop.first %}{{ raise_exception("a late system message") }}{% endif %}
[{{ message.role }}]{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content }}{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
[end]
{% endfor %}
{% if add_generation_prompt %}[assistant]{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


def written_call(name, **arguments):
    """A call as the model and `TEMPLATE` write it."""
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


def named_events(response):
    """The data of a stream whose events are named after their type."""
    events = []
    for event in response.read().decode().removesuffix("\n\n").split("\n\n"):
        name, data = event.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


class ScriptedEngine(EngineClient):
    """Answers each request with the next script: texts to write, `threading.Event`s to wait for, and an ending.

    An iterator stands for the steps that it gives. A script ends with a `Finish` or an exception, or else with EOS.
    """

    def __init__(self, config, tokenizer):
        super().__init__(config, RequestTracker(self._execute, Load.total([])), capacity=16)
        self.tokenizer = tokenizer
        self._tasks = {}
        self.reset()

    def reset(self):
        self.tokens_per_step = 1
        self.cached_tokens = 0
        self.scripts = deque()
        self.requests = []

    def say(self, *script):
        self.scripts.append(script)

    @property
    def prompts(self):
        return [self._text(request.prompt) for request in self.requests]

    def _text(self, tokens):
        return b"".join(map(self.tokenizer.token_bytes, tokens)).decode(errors="replace")

    def _execute(self, command):
        for request in command.add:
            self.requests.append(request)
            script = self.scripts.popleft() if self.scripts else ["Hello."]
            self._tasks[request.rid] = asyncio.create_task(self._play(request.rid, script))
        for rid in command.abort:
            self._tasks[rid].cancel()
            self._deliver(Delta(rid, finish=Finish("abort")))

    async def _play(self, rid, script):
        for step in chain(_flattened(script), [Finish("stop", 2)]):
            if isinstance(step, str):
                await self._write(rid, self.tokenizer.encode(step, add_special_tokens=False))
            elif isinstance(step, threading.Event):
                while not step.is_set():
                    await asyncio.sleep(0.005)
            elif isinstance(step, Finish):
                return self._deliver(Delta(rid, finish=step))
            else:
                return self.tracker.reject(rid, step)

    async def _write(self, rid, tokens):
        for start in range(0, len(tokens), self.tokens_per_step):
            step = tokens[start : start + self.tokens_per_step]
            self._deliver(Delta(rid, step, [self._text([token]) for token in step], [False] * len(step)))
            await asyncio.sleep(0)

    def _deliver(self, delta):
        self.tracker.deliver(Update(self.tracker.load, [replace(delta, cached_tokens=self.cached_tokens)], []))


def _flattened(script):
    for step in script:
        yield from step if isinstance(step, Iterator) else [step]


@dataclass
class Served:
    url: str
    http: httpx.Client
    app: App
    engine: ScriptedEngine  # for a router, its first worker's


@contextlib.contextmanager
def serve_scripted(context_length=2048, app_type=App, **flags):
    folder = str(small_model_folder())
    usual = {"chat_template": TEMPLATE, "tool_call_parser": "hermes", "reasoning_parser": "qwen3"}
    config = ServerConfig(**usual | flags)
    engine_config = EngineConfig(folder, speculative_algorithm="NONE")
    info = EngineInfo(
        engine_config, folder, "Llama", "llama", 49152, [2], {}, context_length, 1 << 20, "none", "script"
    )
    engine = ScriptedEngine(config, Tokenizer(folder))
    app = app_type(ROUTES)
    app.service = Service(engine, info, config)
    with _serving(app, config, engine, asyncio.Event().wait) as served:
        yield served


@contextlib.contextmanager
def route_scripted(*workers, **flags):
    config = RouterConfig(**flags)
    fleet = Fleet(config)
    app = FleetApp(fleet)

    async def follow():
        for worker in workers:
            fleet.add(worker.url)
        await follow_fleet(fleet, app, "the router", quorum=len(workers))

    with _serving(app, config, workers[0].engine, follow) as served:
        wait_for(lambda: app.service, "the router")
        yield served


@contextlib.contextmanager
def _serving(app, config, engine, work):
    """Serve on a thread, with the coroutine function `work` running beside the app."""
    settings = uvicorn.Config(
        with_middleware(app, config), lifespan="off", log_config=None, timeout_graceful_shutdown=0
    )
    server = uvicorn.Server(settings)

    async def run():
        working = asyncio.create_task(work())
        await server.serve([listener])
        working.cancel()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=asyncio.run, args=[run()])
        thread.start()
        try:
            with httpx.Client(base_url=url_of(listener), timeout=60, trust_env=False) as http:
                yield Served(url_of(listener), http, app, engine)
        finally:
            server.should_exit = True
            thread.join()
