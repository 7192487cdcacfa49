"""The table of routes, and those that act on the engine without generating."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable
from functools import partial

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tercel.core.errors import RequestError, TercelError
from tercel.core.output import Delta
from tercel.core.request import Request as EngineRequest
from tercel.core.request import SamplingParams
from tercel.engine.tracker import EngineUnavailable
from tercel.protocol.fields import Fields, Object
from tercel.protocol.replies import GenerateCall
from tercel.server import reports, tokens
from tercel.server.engine_client import UNHEALTHY_AFTER_SECONDS
from tercel.server.generation import Call, Generation
from tercel.server.openai.chat import ChatCall
from tercel.server.openai.completions import CompletionCall
from tercel.server.relay import RelayCall
from tercel.server.service import Service
from tercel.server.static import page
from tercel.server.wire import json_response, read_body

Handler = Callable[[Service, Request], Awaitable[ASGIApp]]

HEALTH_PATHS = ("/health", "/health_generate", "/ready")
_MODEL_PREFIX = "/v1/models/"


class Routes:
    """An ASGI application. Errors are raised, for `Gate` to answer."""

    def __init__(self) -> None:
        self.service: Service | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = _MODEL_PREFIX + "{id}" if scope["path"].startswith(_MODEL_PREFIX) else scope["path"]
        if path not in ROUTES:
            raise HTTPException(404, f"there is no route {path[:200]}")
        methods, handler = ROUTES[path]
        if scope["method"] not in methods:
            raise HTTPException(405, f"{path} takes {' or '.join(methods)}", {"Allow": ", ".join(methods)})
        scope["matched"] = scope["method"], path
        if self.service is None:
            raise EngineUnavailable("the model is still loading")
        response = await handler(self.service, Request(scope, receive))
        await response(scope, receive, send)


def _generating(read: Callable[[Service, Fields], Call]) -> Handler:
    async def handler(service: Service, request: Request) -> ASGIApp:
        service.engine_client.check_room(1)  # before the work of reading a request that would be refused
        return Generation(await read_body(request, service.config, partial(read, service)), service)

    return handler


def _reporting(report: Callable[[Service], Object]) -> Handler:
    async def handler(service: Service, _: Request) -> ASGIApp:
        return json_response(report(service))

    return handler


def _answering(answer: Callable[[Service, Fields], Object]) -> Handler:
    async def handler(service: Service, request: Request) -> ASGIApp:
        return await read_body(request, service.config, lambda fields: json_response(answer(service, fields)))

    return handler


def _generate(service: Service, fields: Fields) -> Call:
    return GenerateCall(service.reader, fields, service.config.incremental_streaming_output)


async def _health(service: Service, _: Request) -> Response:
    if not service.engine_client.healthy:
        raise EngineUnavailable(service.engine_client.refusal or "the engine is not answering")
    return Response()


async def _health_generate(service: Service, request: Request) -> Response:
    """A busy engine proves itself by its output, and a probe would only wait in its queue."""
    tracker = service.engine_client.tracker
    if service.engine_client.healthy and not len(tracker):
        inbox: asyncio.Queue[Delta | TercelError] = asyncio.Queue()
        probe = EngineRequest(f"health-{uuid.uuid4().hex}", [0], SamplingParams(max_new_tokens=1, temperature=0))
        tracker.submit([probe], inbox.put_nowait)
        try:
            outcome = await asyncio.wait_for(inbox.get(), UNHEALTHY_AFTER_SECONDS)
        except TimeoutError:
            outcome = EngineUnavailable("the engine is not answering")
        if isinstance(outcome, TercelError):
            raise EngineUnavailable(str(outcome))
    return await _health(service, request)


async def _flush_cache(service: Service, request: Request) -> Response:
    try:
        deadline = time.monotonic() + float(request.query_params.get("timeout", 0))
    except ValueError:
        raise RequestError("timeout must be a number of seconds") from None
    while not await service.engine_client.flush_cache():
        if not time.monotonic() < deadline or await request.is_disconnected():
            return PlainTextResponse("The cache was not flushed: requests are still running or waiting.\n", 400)
        await asyncio.sleep(0.1)
    return PlainTextResponse("Cache flushed.\n")


async def _abort_request(service: Service, request: Request) -> Response:
    rid, everything = await read_body(
        request, service.config, lambda fields: (fields.get("rid", str, ""), fields.get("abort_all", bool, False))
    )
    if rid or everything:
        service.engine_client.tracker.abort_prefix("" if everything else rid)
    return Response()


async def _metrics(service: Service, _: Request) -> Response:
    return Response(service.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _model(service: Service, request: Request) -> Response:
    if (name := request.scope["path"].removeprefix(_MODEL_PREFIX)) != service.model_name:
        raise HTTPException(404, f"there is no model {name[:200]!r}")
    return json_response(reports.model_card(service))


async def _page(_: Service, __: Request) -> Response:
    return page()


_GET = ("GET", "HEAD")
_POST = ("POST",)
ROUTES: dict[str, tuple[tuple[str, ...], Handler]] = {
    "/": (_GET, _page),
    "/v1/chat/completions": (_POST, _generating(ChatCall)),
    "/v1/completions": (_POST, _generating(CompletionCall)),
    "/generate": (("POST", "PUT"), _generating(_generate)),
    "/relay": (_POST, _generating(RelayCall)),
    "/v1/models": (_GET, _reporting(reports.models)),
    "/v1/models/{id}": (_GET, _model),
    "/v1/loads": (_GET, _reporting(reports.loads)),
    "/health": (_GET, _health),
    "/ready": (_GET, _health),
    "/health_generate": (_GET, _health_generate),
    "/metrics": (_GET, _metrics),
    "/flush_cache": (("GET", "POST"), _flush_cache),
    "/abort_request": (_POST, _abort_request),
    **dict.fromkeys(("/server_info", "/get_server_info"), (_GET, _reporting(reports.server_info))),
    **dict.fromkeys(("/model_info", "/get_model_info"), (_GET, _reporting(reports.model_info))),
    **dict.fromkeys(("/tokenize", "/v1/tokenize"), (_POST, _answering(tokens.tokenize))),
    **dict.fromkeys(("/detokenize", "/v1/detokenize"), (_POST, _answering(tokens.detokenize))),
}
