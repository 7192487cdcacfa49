"""Short ways to call a test server. Every reply is parsed as strict JSON."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import wait_for

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
LOOP = "red green blue black white " * 7 + "red green blue black white"
REPEAT = [{"role": "user", "content": f"Repeat this exactly: {LOOP}"}]
OK_SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
ENDLESS = {"prompt": LOOP, "max_tokens": 4000, "ignore_eos": True, "speculate": False, "temperature": 0}
_DEFAULTS = {"temperature": 0, "return_spec_tokens_details": True}


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def post(server, path, body):
    """The reply, or a stream's chunks."""
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return strict_json(response.text)
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [strict_json(event.removeprefix("data: ")) for event in events if event]  # a keep-alive is empty


def complete(server, prompt=LOOP, **fields):
    return post(server, COMPLETIONS, _DEFAULTS | {"prompt": prompt} | fields)


def chat(server, messages=REPEAT, **fields):
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    return post(server, CHAT, _DEFAULTS | {"messages": messages} | fields)


def generate(server, text=LOOP, params=None, **fields):
    return post(server, "/generate", {"text": text, "sampling_params": {"temperature": 0} | (params or {})} | fields)


def only(reply):
    (choice,) = reply["choices"]
    return choice


def streamed(chunks):
    return [choice for chunk in chunks for choice in chunk["choices"]]


def joined(chunks, key):
    return "".join(choice["delta"].get(key, "") for choice in streamed(chunks))


def streamed_entries(chunks):
    return [entry for choice in streamed(chunks) for entry in choice["logprobs"]["content"]]


def undrafted(entries):
    """Chat entries without the one key that depends on speculation."""
    return [{key: value for key, value in entry.items() if key != "drafted"} for entry in entries]


def accepted(reply):
    details = (reply[-1] if isinstance(reply, list) else reply)["sglext"]["spec_tokens_details"]
    return sum(each.get("spec_num_correct_drafts", 0) for each in (details if isinstance(details, list) else [details]))


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def load(server):
    return server.http.get("/v1/loads").json()["loads"][0]


def metric(server, name, **labels):
    """The sum of the series that have these labels."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"sglang:{name}"]
    values = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
    assert values
    return sum(values)


def wait_until_open(server, count):
    def open_requests():
        now = load(server)
        return now["num_running_reqs"] + now["num_waiting_reqs"]

    wait_for(lambda: open_requests() == count, f"{count} requests")


@contextlib.contextmanager
def open_stream(server, body=ENDLESS, path=COMPLETIONS):
    """Yield the events after the first. Leaving disconnects."""
    with server.http.stream("POST", path, json=body | {"stream": True}) as response:
        events = (line.removeprefix("data: ") for line in response.iter_lines() if line)
        assert "error" not in strict_json(next(events))
        yield events


@contextlib.contextmanager
def unread_request(server, body, path=COMPLETIONS):
    """Send a request and read nothing. Leaving disconnects."""
    payload = json.dumps(body).encode()
    headers = [f"POST {path} HTTP/1.1", "Host: test", f"Content-Length: {len(payload)}"]
    headers += [f"Authorization: {key}" for key in server.http.headers.get_list("authorization")]
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", server.http.base_url.port))
        connection.sendall("\r\n".join([*headers, "", ""]).encode() + payload)
        yield connection
