"""A front end on another origin, in Chromium, against a server that allows it."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.page.steps import KEY

POST_JSON = """async ([url, key, body]) => {
    const headers = {"Content-Type": "application/json", "x-api-key": key};
    const response = await fetch(url, {method: "POST", headers, body: JSON.stringify(body)});
    return [response.status, await response.text()];
}"""


@pytest.fixture
def other_site(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


def test_an_allowed_page_reads_streams_and_errors(blank, server, other_site):
    blank.goto(other_site)
    url = f"{server.url}/v1/completions"
    body = {"prompt": "Hi", "max_tokens": 2, "stream": True}
    status, text = blank.evaluate(POST_JSON, [url, KEY.encode().decode("latin-1"), body])
    assert (status, text.endswith("data: [DONE]\n\n")) == (200, True)
    status, text = blank.evaluate(POST_JSON, [url, "wrong", body])
    assert (status, "API key" in text) == (401, True)
