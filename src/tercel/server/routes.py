"""The list of routes, and the handlers of those that do not generate."""

import asyncio
import time
import uuid
from collections.abc import Callable, Sequence
from functools import partial

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp

from tercel.core.errors import RequestError, TercelError
from tercel.core.output import Delta
from tercel.core.request import Request as EngineRequest
from tercel.core.request import SamplingParams
from tercel.engine.tracker import EngineUnavailable
from tercel.protocol.anthropic.messages import MessagesCall, count_tokens
from tercel.protocol.call import Failure, Framing, HttpCall
from tercel.protocol.fields import Object, WireStruct
from tercel.protocol.model import ServedModel
from tercel.protocol.openai.chat import ChatCall
from tercel.protocol.openai.completions import CompletionCall
from tercel.protocol.openai.framing import OPENAI_FRAMING
from tercel.protocol.relay import RelayCall
from tercel.protocol.responses.call import ResponsesCall
from tercel.protocol.sglang.generate import GenerateCall
from tercel.protocol.sglang.tokenize import detokenize, tokenize
from tercel.server import reports
from tercel.server.app import GET, POST, ApiRoute, service_of
from tercel.server.bodies import json_response, read_body
from tercel.server.engine_client import UNHEALTHY_AFTER_SECONDS
from tercel.server.errors import FAILURE
from tercel.server.service import Service
from tercel.server.static import PAGE_ROUTES
from tercel.server.streaming import CallResponse

HEALTH_PATHS = ("/health", "/health_generate", "/ready")


class AbortBody(WireStruct):
    rid: str = ""  # aborts every request whose id starts with this
    abort_all: bool = False


def call_route(path: str, call_type: type[HttpCall], methods: Sequence[str] = POST) -> ApiRoute:
    """A route that generates, in the wire format of `call_type`."""

    async def handler(request: Request) -> ASGIApp:
        service = service_of(request)
        service.engine_client.check_room(1)  # refuse early, to save parsing and tokenising the body
        call = await read_body(request, service.config, partial(call_type.read, service.model))
        return CallResponse(call, service)

    return ApiRoute(path, methods, handler, call_type.framing)


def _query_route(
    path: str, answer: Callable[[ServedModel, Object], Object], framing: Framing = OPENAI_FRAMING
) -> ApiRoute:
    """A POST route whose answer needs the model's tokenizer or template, but not the engine."""

    async def handler(request: Request) -> Response:
        service = service_of(request)
        return await read_body(request, service.config, lambda values: json_response(answer(service.model, values)))

    return ApiRoute(path, POST, handler, framing)


def _report_route(path: str, report: Callable[[Service], Object]) -> ApiRoute:
    """A route that describes the server."""

    async def handler(request: Request) -> Response:
        return json_response(report(service_of(request)))

    return ApiRoute(path, GET, handler)


async def _health(request: Request) -> Response:
    engine_client = service_of(request).engine_client
    if not engine_client.healthy:
        raise EngineUnavailable(engine_client.refusal or "the engine is not answering")
    return Response()


async def _health_generate(request: Request) -> Response:
    """Check health, after having an idle engine generate a token.

    A busy engine gets no probe: its updates show that it is alive, and a probe would wait behind its requests.
    """
    engine_client = service_of(request).engine_client
    if engine_client.healthy and not len(engine_client.tracker):
        inbox: asyncio.Queue[Delta | TercelError] = asyncio.Queue()
        probe = EngineRequest(f"health-{uuid.uuid4().hex}", [0], SamplingParams(max_new_tokens=1, temperature=0))
        engine_client.tracker.submit([probe], inbox.put_nowait)
        try:
            outcome = await asyncio.wait_for(inbox.get(), UNHEALTHY_AFTER_SECONDS)
        except TimeoutError:
            outcome = EngineUnavailable("the engine is not answering")
        if isinstance(outcome, TercelError):
            raise EngineUnavailable(str(outcome))
    return await _health(request)


async def _flush_cache(request: Request) -> Response:
    engine_client = service_of(request).engine_client
    try:
        deadline = time.monotonic() + float(request.query_params.get("timeout", 0))
    except ValueError:
        raise RequestError("timeout must be a number of seconds") from None
    while not await engine_client.flush_cache():
        if not time.monotonic() < deadline or await request.is_disconnected():  # a timeout of NaN ends at once
            request.scope[FAILURE] = Failure(400, "requests are still running or waiting")
            return PlainTextResponse("The cache was not flushed: requests are still running or waiting.\n", 400)
        await asyncio.sleep(0.1)
    return PlainTextResponse("Cache flushed.\n")


async def _abort_request(request: Request) -> Response:
    service = service_of(request)
    body = await read_body(request, service.config, AbortBody.read)
    if body.rid or body.abort_all:
        service.engine_client.tracker.abort_prefix("" if body.abort_all else body.rid)
    return Response()


async def _metrics(request: Request) -> Response:
    return Response(service_of(request).metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _model(request: Request) -> Response:
    service = service_of(request)
    name = request.path_params["id"]
    if name != service.model.name:
        raise HTTPException(404, f"there is no model {name[:200]!r}")
    return json_response(reports.model_card(service))


ROUTES = [
    call_route("/v1/chat/completions", ChatCall),
    call_route("/v1/completions", CompletionCall),
    call_route("/v1/responses", ResponsesCall),
    call_route("/v1/messages", MessagesCall),
    call_route("/generate", GenerateCall, ("POST", "PUT")),
    call_route("/relay", RelayCall),
    _query_route("/v1/messages/count_tokens", count_tokens, MessagesCall.framing),
    _query_route("/tokenize", tokenize),
    _query_route("/v1/tokenize", tokenize),
    _query_route("/detokenize", detokenize),
    _query_route("/v1/detokenize", detokenize),
    _report_route("/v1/models", reports.models),
    _report_route("/v1/loads", reports.loads),
    _report_route("/server_info", reports.server_info),
    _report_route("/get_server_info", reports.server_info),
    _report_route("/model_info", reports.model_info),
    _report_route("/get_model_info", reports.model_info),
    ApiRoute("/v1/models/{id:path}", GET, _model),
    ApiRoute("/health", GET, _health),
    ApiRoute("/ready", GET, _health),
    ApiRoute("/health_generate", GET, _health_generate),
    ApiRoute("/metrics", GET, _metrics),
    ApiRoute("/flush_cache", ("GET", "POST"), _flush_cache),
    ApiRoute("/abort_request", POST, _abort_request),
    *PAGE_ROUTES,
]
