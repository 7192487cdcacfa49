"""The API key's headers, and calls from other sites' pages."""

import asyncio

import httpx
import pytest
from starlette.responses import StreamingResponse

from tercel.core.errors import LoadError
from tercel.fleet.app import FleetApp
from tercel.fleet.config import RouterConfig
from tercel.fleet.members import Fleet
from tercel.server.app import POST, ApiRoute, App
from tercel.server.config import ServerConfig
from tercel.server.launch import warn_if_exposed
from tercel.server.middleware import with_middleware
from tercel.server.origins import read_origins
from tercel.server.routes import ROUTES

FRONT_END = "http://localhost:3000"
KEY = {"x-api-key": "sesame"}
ALLOW_ORIGIN = "access-control-allow-origin"


async def stream(_):
    return StreamingResponse(iter([b"data: 1\n\n"]), media_type="text/event-stream")


def ask(method, path, headers, config, app=None):
    app = app or App([*ROUTES, ApiRoute("/stream", POST, stream)])
    http = httpx.AsyncClient(transport=httpx.ASGITransport(with_middleware(app, config)), base_url="http://server")
    return asyncio.run(http.request(method, path, headers=headers))


def preflight(origin, method="POST"):
    wanted = "authorization,x-api-key,x-stainless-os"
    return {"Origin": origin, "Access-Control-Request-Method": method, "Access-Control-Request-Headers": wanted}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (KEY, 200),
        ({"Authorization": "bearer sesame"}, 200),
        (KEY | {"Authorization": "Bearer placeholder"}, 200),
        ({"x-api-key": "placeholder", "Authorization": "Bearer sesame"}, 200),
        ({"x-api-key": "wrong"}, 401),
        ({"x-api-key": "é".encode()}, 401),
        ({"Authorization": "Basic sesame"}, 401),
        ({}, 401),
    ],
)
def test_the_key_may_be_in_either_header(headers, status):
    assert ask("POST", "/stream", headers, ServerConfig(api_key="sesame")).status_code == status


def test_a_key_may_end_in_a_byte_that_is_a_space_in_latin_1():
    assert ask("POST", "/stream", {"x-api-key": "voilà".encode()}, ServerConfig(api_key="voilà")).status_code == 200


@pytest.mark.parametrize(
    ("text", "origins"),
    [
        ("", []),
        ("[]", []),
        ("*", ["*"]),
        ('["*"]', ["*"]),
        ('["http://a.test", "app://editor"]', ["http://a.test", "app://editor"]),
        ("HTTPS://A.test:443/, http://[::1]:3000", ["https://a.test", "http://[::1]:3000"]),
    ],
)
def test_origins_are_read_as_browsers_spell_them(text, origins):
    assert read_origins(text) == origins


@pytest.mark.parametrize("text", ["localhost:3000", "http://a.test/chat", "https://*.a.test", "null", "[1]", "[*]"])
def test_an_origin_that_could_never_match_is_refused(text):
    with pytest.raises(LoadError, match="--allowed-origins"):
        ServerConfig(allowed_origins=text)


def test_a_preflight_needs_no_key():
    config = ServerConfig(api_key="sesame", allowed_origins=FRONT_END)
    response = ask("OPTIONS", "/v1/chat/completions", preflight(FRONT_END), config)
    assert (response.status_code, response.headers[ALLOW_ORIGIN]) == (200, FRONT_END)
    assert "x-stainless-os" in response.headers["access-control-allow-headers"]


@pytest.mark.parametrize(
    ("path", "key", "status"), [("/stream", KEY, 200), ("/stream", {}, 401), ("/no", KEY, 404), ("/generate", KEY, 503)]
)
def test_streams_and_errors_can_be_read_by_an_allowed_origin(path, key, status):
    config = ServerConfig(api_key="sesame", allowed_origins=FRONT_END)
    response = ask("POST", path, key | {"Origin": FRONT_END}, config)
    assert (response.status_code, response.headers[ALLOW_ORIGIN]) == (status, FRONT_END)


@pytest.mark.parametrize("allowed", ["", "http://localhost:3001"])
@pytest.mark.parametrize("method", ["OPTIONS", "POST"])
def test_other_origins_get_no_permission(allowed, method):
    response = ask(method, "/stream", preflight(FRONT_END), ServerConfig(allowed_origins=allowed))
    assert ALLOW_ORIGIN not in response.headers


@pytest.mark.parametrize(("path", "method", "status"), [("/generate", "POST", 200), ("/workers", "PUT", 400)])
def test_a_page_may_call_a_router_but_not_change_its_workers(path, method, status):
    config = RouterConfig(allowed_origins="*")
    assert ask("OPTIONS", path, preflight(FRONT_END, method), config, FleetApp(Fleet(config))).status_code == status


@pytest.mark.parametrize(("key", "warns"), [(None, True), ("sesame", False)])
def test_every_origin_without_a_key_is_warned_of(caplog, key, warns):
    warn_if_exposed("127.0.0.1", ServerConfig(api_key=key, allowed_origins="*"))
    assert ("--allowed-origins" in caplog.text) == warns
