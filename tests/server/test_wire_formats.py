"""The server is the same for every wire format: a format with its own framing needs only a route."""

import asyncio

import httpx
import msgspec
import pytest

from tercel.core.config import EngineConfig
from tercel.core.request import SamplingParams
from tercel.engine.build import build_engine
from tercel.engine.thread import EngineThread
from tercel.protocol.call import HttpCall
from tercel.protocol.fields import WireStruct
from tercel.protocol.request import Chat, GenerationRequest, Prompt
from tercel.server.app import App
from tercel.server.config import ServerConfig
from tercel.server.engine_client import EngineClient
from tercel.server.middleware import with_middleware
from tercel.server.routes import ROUTES, call_route
from tercel.server.service import Service
from tests.support.server import SMALL_MODEL

KEY = {"Authorization": "Bearer sesame"}
QUESTION = "Name three colours."


class NamedEvents:
    end_of_stream = b""

    def frame(self, chunk):
        return b"event: %b\ndata: %b\n\n" % (chunk["type"].encode(), msgspec.json.encode(chunk))

    def error_body(self, failure):
        return {"problem": failure.message}

    def error_chunk(self, failure):
        return {"type": "problem", "message": failure.message}


class Question(WireStruct):
    question: str
    stream: bool = False


class QuestionCall(HttpCall):
    framing = NamedEvents()

    @classmethod
    def read(cls, model, values):
        body = Question.read(values)
        prompt = Prompt(Chat([{"role": "user", "content": body.question}]), SamplingParams(6, temperature=0))
        return cls(model.prepare(GenerationRequest([prompt], "question")), body.stream)

    def write(self, events):
        return [{"type": "text", "text": event.text} for event in events if self.stream]

    def last_chunks(self):
        return [{"type": "end", "tokens": self.generation.usage.completion_tokens}]

    def result(self):
        return {"answer": self.generation.outputs[0].reply.content}


class ThreadClient(EngineClient):
    """Hands the deltas of an engine thread over to the event loop, where the server expects them."""

    def submit(self, requests, listener):
        event_loop = asyncio.get_running_loop()
        super().submit(requests, lambda outcome: event_loop.call_soon_threadsafe(listener, outcome))


@pytest.fixture(scope="module")
def ask():
    engine = EngineThread(build_engine(EngineConfig(SMALL_MODEL, max_total_tokens=256, speculative_algorithm="NONE")))
    config = ServerConfig(api_key="sesame")
    app = App([*ROUTES, call_route("/ask", QuestionCall)])
    app.service = Service(ThreadClient(config, engine.tracker, capacity=4), engine.info, config)
    http = httpx.AsyncClient(transport=httpx.ASGITransport(with_middleware(app, config)), base_url="http://server")
    yield lambda method, path, body=None, headers=KEY: asyncio.run(
        http.request(method, path, json=body, headers=headers)
    )
    engine.stop()


def test_a_new_format_gives_the_chat_routes_answer_in_its_own_framing(ask):
    chat = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 6, "temperature": 0}
    reply = ask("POST", "/v1/chat/completions", chat).json()
    answer = reply["choices"][0]["message"]["content"]
    assert answer
    assert ask("POST", "/ask", {"question": QUESTION}).json() == {"answer": answer}

    *events, last, rest = ask("POST", "/ask", {"question": QUESTION, "stream": True}).text.split("\n\n")
    texts = [msgspec.json.decode(event.removeprefix("event: text\ndata: "))["text"] for event in events]
    assert "".join(texts) == answer
    tokens = reply["usage"]["completion_tokens"]
    assert (last, rest) == (f'event: end\ndata: {{"type":"end","tokens":{tokens}}}', "")


@pytest.mark.parametrize(
    ("method", "headers", "status", "words"),
    [("POST", KEY, 400, "question is required"), ("POST", {}, 401, "API key"), ("GET", KEY, 405, "/ask takes POST")],
)
def test_every_error_on_its_route_has_the_formats_shape(ask, method, headers, status, words):
    response = ask(method, "/ask", {}, headers)
    assert (response.status_code, list(response.json())) == (status, ["problem"])
    assert words in response.json()["problem"]


@pytest.mark.parametrize(
    ("method", "path", "status", "allowed"),
    [
        ("GET", "/health/", 404, None),
        ("GET", "/health%0A", 404, None),
        ("GET", f"/v1/models/{SMALL_MODEL}", 200, None),
        ("GET", "/generate", 405, "POST, PUT"),
        ("HEAD", "/flush_cache", 405, "GET, POST"),
    ],
)
def test_routes_match_exactly(ask, method, path, status, allowed):
    response = ask(method, path)
    assert (response.status_code, response.headers.get("allow")) == (status, allowed)
