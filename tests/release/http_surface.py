"""The facts of a server and of a router: routes, replies, request fields, metrics and environment variables."""

import json
import os
import re
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

from tests.release import requests
from tests.release.command_surface import SGLANG_FLAGS
from tests.release.facts import PORTABLE_ISA, shape
from tests.support.fleet import route
from tests.support.server import serve

_MODEL_NAME = "tiny/model"
_MAX_REQUEST_BYTES = 20_000
_REPORTS = (
    "/",
    "/v1/models",
    f"/v1/models/{_MODEL_NAME}",
    "/v1/loads",
    "/health",
    "/ready",
    "/health_generate",
    "/server_info",
    "/get_server_info",
    "/model_info",
    "/get_model_info",
    "/flush_cache?timeout=60",
    "/workers",
)
_ACTIONS = ("/relay", "/abort_request", "/tokenize", "/v1/tokenize", "/detokenize", "/v1/detokenize")
_METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE")
_PLAIN_HEADERS = ("content-length", "content-type", "date", "server", "transfer-encoding")
_WRONG_TYPE = [[{}]]  # fits no field
_EVENTS = {
    "publisher": "zmq",
    "endpoint": "tcp://127.0.0.1:0",
    "bind": True,
    "replay_endpoint": "tcp://127.0.0.1:0",
    "buffer_steps": 1000,
    "hwm": 1000,
    "max_queue_size": 1000,
    "topic": "topic",
    "format": "default",
}


def observe_http(model):
    """The facts of a server and of a router in front of it, by the names of their files."""
    flags = ["--device", "cpu", "--threads", 1, "--max-total-tokens", 4096, "--no-speculative-adaptive"]
    flags += ["--served-model-name", _MODEL_NAME, "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]
    flags += ["--kv-events-config", json.dumps(_EVENTS), "--log-level", "INFO", *SGLANG_FLAGS]
    limit = ["--max-request-bytes", _MAX_REQUEST_BYTES]
    env = {"TERCEL_API_KEY": "worker key", "TERCEL_ISA": PORTABLE_ISA, "SGLANG_RETURN_ORIGINAL_LOGPROB": "1"}
    with serve(*flags, *limit, model=model, env=env) as server:
        server.http.headers["Authorization"] = "Bearer worker key"
        facts = {"fields": _field_facts(server.http), "server": _route_facts(server.http)}
        report = server.http.get("/server_info").json()
        facts["server"]["TERCEL_ISA"] = {report["instruction_set"]}
        facts["server"]["SGLANG_RETURN_ORIGINAL_LOGPROB"] = {str(report["return_original_logprob"])}
        with (
            mock.patch.dict(os.environ, TERCEL_WORKER_API_KEY="worker key"),
            route([server.url], *limit, "--worker-startup-timeout-secs", 60, api_key="router key") as router,
        ):
            facts["router"] = _route_facts(router.http) | _membership_facts(router.http, server.url)
    return facts


def events(response):
    """The data of each server-sent event."""
    return [event.removeprefix("data: ") for event in response.text.split("\n\n") if event]


def _reply_facts(response):
    media_type = response.headers.get("content-type", "").partition(";")[0]
    facts = {f"status: {response.status_code}"}
    facts |= {f"header {name}" for name in response.headers if name not in _PLAIN_HEADERS}
    if media_type:
        facts.add(f"header content-type: {media_type}")
    if media_type == "application/json":
        facts |= shape(response.json())
    if media_type == "text/event-stream":
        *chunks, last = events(response)
        facts |= shape([json.loads(chunk) for chunk in chunks], "chunks") | {f"last event: {last}"}
        facts.discard("chunks[].meta_info.finish_reason")  # null in all chunks but the last, which may be the only one
    if response.status_code == 413:  # the type is Python's name for the status, which 3.13 changed
        facts = {re.sub(r'(type): "\w+"', r"\1", fact) for fact in facts}
    return facts


def _route_facts(http):
    replies = {}
    for path, bodies in requests.GENERATING.items():
        for name, body in bodies.items():
            replies[f"POST {path}, {name}"] = http.post(path, json=body)
            replies[f"POST {path}, {name}, streamed"] = http.post(path, json=body | {"stream": True})
        replies[f"POST {path}, no prompt"] = http.post(path, json={})
    for prefix in ("", "/v1"):
        replies[f"POST {prefix}/tokenize"] = http.post(f"{prefix}/tokenize", json={"prompt": "a"})
        replies[f"POST {prefix}/detokenize"] = http.post(f"{prefix}/detokenize", json={"tokens": [1]})
    replies["POST /tokenize, a batch"] = http.post("/tokenize", json={"prompt": ["a"]})
    replies["POST /detokenize, a batch"] = http.post("/detokenize", json={"tokens": [[1]]})
    replies["POST /abort_request"] = http.post("/abort_request", json={"rid": "nobody"})
    replies |= _errors(http)
    methods = {}
    for path in (*_REPORTS, *_ACTIONS, *requests.GENERATING, "/metrics"):
        methods[path] = [method for method in _METHODS if http.request(method, path).status_code not in (404, 405)]
    replies |= {f"GET {path}": http.get(path) for path in _REPORTS if methods[path]}
    facts = {subject: _reply_facts(response) for subject, response in replies.items()}
    facts["routes"] = {f"{method} {path}" for path in methods for method in methods[path]}
    facts["routes without a key"] = {
        path for path in _REPORTS if http.get(path, headers={"Authorization": ""}).is_success
    }
    return facts | {"metrics": _metric_facts(http.get("/metrics").text)}


def _errors(http):
    bad_grammar = requests.COMPLETION | {"regex": "(", "stream": True}
    return {
        "a body that is not JSON": http.post("/generate", content="{"),
        "a body that is too large": http.post("/generate", content=" " * (_MAX_REQUEST_BYTES + 1)),
        "a bad grammar, streamed": http.post("/v1/completions", json=bad_grammar),
        "a wrong key": http.get("/v1/models", headers={"Authorization": "Bearer wrong"}),
        "an unknown route": http.get("/nothing"),
        "an unknown model": http.get("/v1/models/nothing"),
        "a wrong method": http.delete("/generate"),
    }


def _membership_facts(http, url):
    replies = {
        "DELETE /workers": http.request("DELETE", "/workers", json={"url": url}),
        "no worker is ready": http.post("/generate", json=requests.GENERATE),
        "PUT /workers": http.put("/workers", json={"url": url}),
    }
    return {subject: _reply_facts(response) for subject, response in replies.items()}


def _metric_facts(text):
    facts = set()
    for family in text_string_to_metric_families(text):
        if not family.name.endswith("_created"):  # the Prometheus library's own
            facts.add(f"{family.name}: {family.type}")
            facts |= {f"{family.name}: label {label}" for sample in family.samples for label in sample.labels}
    return facts


def _field_facts(http):
    def post_to(path, plain):
        return lambda fields: http.post(path, json=plain | fields)

    def post_sampling(fields):
        sampling = requests.GENERATE["sampling_params"] | fields
        return http.post("/generate", json=requests.GENERATE | {"sampling_params": sampling})

    def post_as_text(fields):
        body = "\ufeff" + json.dumps(requests.GENERATE | fields)
        return http.post("/generate", content=body, headers={"Content-Type": "text/plain"})

    without_text = requests.GENERATE | {"text": None}
    with_tools = requests.CHAT | {"tools": requests.TOOLS}
    trials = {
        "/generate": (post_to("/generate", requests.GENERATE), requests.GENERATE_FIELDS),
        "/generate, from ids": (post_to("/generate", without_text), [("input_ids", [1]), ("input_ids", [[1], [2]])]),
        "/generate, sampling_params": (post_sampling, requests.SAMPLING_PARAMS),
        "/generate, as plain text with a byte-order mark": (post_as_text, [("stream", False)]),
        "/v1/completions": (post_to("/v1/completions", requests.COMPLETION), requests.COMPLETION_FIELDS),
        "/v1/chat/completions": (post_to("/v1/chat/completions", with_tools), requests.CHAT_FIELDS),
        "/tokenize": (post_to("/tokenize", {"prompt": "a"}), [("add_special_tokens", False)]),
        "/detokenize": (post_to("/detokenize", {"tokens": [1]}), [("skip_special_tokens", False)]),
        "/abort_request": (post_to("/abort_request", {}), [("rid", "nobody"), ("abort_all", True)]),
    }
    return {subject: _try_fields(post, fields) for subject, (post, fields) in trials.items()}


def _try_fields(post, fields):
    """Unknown fields are accepted too. Only a field that is still read refuses a value of the wrong type."""
    names = {name for name, _ in fields}
    # Without a limit, a reply would run to the end of the context.
    nulls = [(name, None) for name in names - {"max_tokens", "max_new_tokens"}]
    facts = {f"{name}: takes {value!r}" for name, value in [*fields, *nulls] if post({name: value}).is_success}
    for name in names:
        response = post({name: _WRONG_TYPE})
        if response.status_code == 400 and name in response.json()["message"]:
            facts.add(f"{name}: refuses a wrong type by name")
    return facts
