"""Streams that wait. Each engine here stays silent until the client has seen keep-alives."""

import asyncio
import json
import logging
import threading

import anthropic
import openai
import pytest

from tercel.core.errors import RequestError
from tercel.server import streaming
from tercel.server.app import App
from tests.support.scripted import route_scripted, serve_scripted

QUESTION = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "read"}}
BODIES = {
    "/generate": {"text": "Hi"},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": QUESTION, "tools": [TOOL]},
    "/v1/messages": {"messages": QUESTION, "tools": [TOOL["function"]]},
    "/v1/responses": {"input": "Hi", "tools": [{"type": "function", "name": "read"}]},
}
KEEP_ALIVE_LINES = {"/v1/messages": "event: ping", "/v1/responses": "event: response.in_progress"}  # or else blank


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)


def read_releasing(front, path, gate):
    """A stream's lines. The gate opens after ten keep-alives with no other event between them."""
    keep_alive = KEEP_ALIVE_LINES.get(path, "")
    lines = []
    in_a_row = 0
    with front.http.stream("POST", path, json=BODIES[path] | {"stream": True}) as reply:
        assert reply.status_code == 200
        for line in reply.iter_lines():
            lines.append(line)
            if line == keep_alive:
                in_a_row += 1
            elif line.startswith("event:" if keep_alive else "data:"):
                in_a_row = 0
            if in_a_row == 10:
                gate.set()
    return lines


@pytest.mark.parametrize("path", BODIES)
def test_every_route_speaks_before_its_first_token(impatient, front, engine, path):
    gate = threading.Event()
    engine.say(gate, "Hello")
    lines = read_releasing(front, path, gate)
    # SGLang's benchmark clients read a stream like this, so a comment line would end their request.
    data = [line.removeprefix("data: ") for line in lines if line and not line.startswith("event: ")]
    chunks = [json.loads(line) for line in data if line != "[DONE]"]
    assert any("Hello" in str(chunk) for chunk in chunks)
    if path not in KEEP_ALIVE_LINES:
        assert "Hello" in str(chunks[0]), "a benchmark takes the first chunk for the first token"


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_tokens_whose_text_is_held_back_do_not_put_off_keep_alives(impatient, front, engine, path):
    gate = threading.Event()

    def endless_space():
        while not gate.is_set():
            yield " "

    engine.say("<tool_call>", endless_space(), '{"name": "read", "arguments": {}}</tool_call>')
    assert any('"name":"read"' in line for line in read_releasing(front, path, gate))


def test_the_sdks_read_past_keep_alives(impatient, server, engine):
    def pause():
        gate = threading.Event()
        threading.Timer(0.1, gate.set).start()
        return gate

    def script():
        for words in ("One", " two"):
            yield pause()
            yield words

    for _ in range(3):
        engine.say(script())
    messages = anthropic.Anthropic(base_url=server.url, api_key="sesame").messages
    with messages.stream(model="any", max_tokens=9, messages=QUESTION) as stream:
        assert stream.get_final_text() == "One two"
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesame")
    with client.responses.stream(model="any", input="Hi") as stream:
        assert stream.get_final_response().output_text == "One two"
    with client.chat.completions.stream(model="any", messages=QUESTION) as stream:
        assert stream.get_final_completion().choices[0].message.content == "One two"


@pytest.mark.parametrize("path", BODIES)
def test_a_refusal_is_a_400_if_it_comes_before_a_keep_alive_and_else_an_event(monkeypatch, front, engine, path):
    engine.say(RequestError("a bad grammar"))
    assert front.http.post(path, json=BODIES[path] | {"stream": True}).status_code == 400

    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)
    gate = threading.Event()
    engine.say(gate, RequestError("a bad grammar"))
    assert any('"error":{' in line and "a bad grammar" in line for line in read_releasing(front, path, gate))


class FreezableApp(App):
    """Once frozen, it answers no new request. Its open streams still get keep-alives."""

    is_frozen = False

    async def __call__(self, scope, receive, send):
        if self.is_frozen:
            await asyncio.Event().wait()
        await super().__call__(scope, receive, send)


def test_a_workers_keep_alives_do_not_hide_that_it_hangs(impatient, caplog):
    caplog.set_level(logging.INFO, "tercel")
    flags = {"policy": "round_robin", "watchdog_timeout": 1, "health_check_interval_secs": 0.05}
    with (
        serve_scripted(app_type=FreezableApp) as first,
        serve_scripted(app_type=FreezableApp) as second,
        route_scripted(first, second, **flags) as router,
    ):
        for worker in (first, second):
            worker.engine.say("One", threading.Event())
        with router.http.stream("POST", "/v1/completions", json={"prompt": "A secret", "stream": True}) as reply:
            lines = reply.iter_lines()
            next(line for line in lines if "One" in line)
            hung, spare = (first, second) if first.engine.requests else (second, first)
            spare.engine.reset()
            spare.engine.say("One two")
            hung.app.is_frozen = True
            texts = [json.loads(line[6:])["choices"][0]["text"] for line in lines if line.startswith("data: {")]
    assert "".join(texts) == " two"
    assert f"Failover from {hung.url} to {spare.url} after 1 tokens: it stopped answering" in caplog.text
    for resolved in ("round_robin", "context length 2048", "tool-call parser hermes", "no API key"):
        assert resolved in caplog.text
    assert "secret" not in caplog.text
