"""What every HTTP request passes through, outermost first: counting and logging, CORS, errors as JSON, the guards."""

import hmac
import logging
import os
import time
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tercel.protocol.call import Failure
from tercel.server.app import GET, MATCHED, POST, App
from tercel.server.browsers import HIDDEN_ORIGIN, foreign_origin
from tercel.server.config import ServerConfig
from tercel.server.errors import FAILURE, error_response
from tercel.server.failure_log import REFUSED_ORIGIN, log_failure
from tercel.server.origins import read_origins
from tercel.server.routes import HEALTH_PATHS
from tercel.server.static import is_page, page

logger = logging.getLogger("tercel")

_CLIENT_LEFT = 499  # by nginx's convention; it is counted and logged, never sent
_CHALLENGE = {"WWW-Authenticate": "Bearer"}


def with_middleware(app: App, config: ServerConfig) -> ASGIApp:
    origins = read_origins(config.allowed_origins)
    keyed = app if config.api_key is None else ApiKeyMiddleware(app, config.api_key)
    guarded = OriginMiddleware(keyed, origins, has_key=config.api_key is not None)
    answering = _with_cors(ErrorMiddleware(guarded, app), origins)
    return MetricsMiddleware(answering, app, config.log_requests)


def _with_cors(inner: ASGIApp, origins: list[str]) -> ASGIApp:
    if not origins:
        return inner
    return CORSMiddleware(
        inner,
        allow_origins=origins,
        allow_methods=(*GET, *POST),  # not PUT or DELETE, with which a page could change a router's workers
        allow_headers=["*"],  # each SDK sends some of its own
        allow_private_network=True,
        expose_headers=["*"],
    )


@dataclass(frozen=True)
class MetricsMiddleware:
    """Counts each request, and logs it if it failed or --log-requests is set."""

    inner: ASGIApp
    app: App
    log_requests: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = _CLIENT_LEFT
        started = time.monotonic()
        metrics = self.app.service.metrics if self.app.service else None

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        if metrics:
            metrics.http_active += 1
        try:
            await self.inner(scope, receive, send_noting_status)
        finally:
            # Use the route's pattern, not the path: a client's paths could create endless series and forge log lines.
            method, endpoint = scope.get(MATCHED, ("other", "other"))
            if metrics:
                metrics.http_active -= 1
                metrics.observe_http(endpoint, method, status)
            if status != _CLIENT_LEFT:
                log_failure(scope, status)
            if self.log_requests:
                logger.info("%s %s %d in %.3f s", method, endpoint, status, time.monotonic() - started)


@dataclass(frozen=True)
class ErrorMiddleware:
    """Answers an exception with an error in the wire format of the request's route."""

    inner: ASGIApp
    app: App

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.inner(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(error, self.app.framing_for(scope), scope)(scope, receive, send)


@dataclass(frozen=True)
class OriginMiddleware:
    """Refuses requests from other sites' pages, unless an API key guards the route.

    CORS is not enough: it hides the reply from such a page, but the request still runs.
    """

    inner: ASGIApp
    allowed: list[str]
    has_key: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = not self.has_key or scope["path"] == "/health_generate"  # needs no key, yet runs the model
        if is_open and (origin := foreign_origin(scope, self.allowed)) is not None:
            scope[REFUSED_ORIGIN] = origin
            raise HTTPException(403, _refusal(origin))
        await self.inner(scope, receive, send)


def _refusal(origin: str) -> str:
    if origin == HIDDEN_ORIGIN:
        return "a browser may make this call only from a page that shows its origin, and that --allowed-origins names"
    return f"this page may call the server only if the server is started with --allowed-origins {origin[:200]!r}"


@dataclass(frozen=True, repr=False)
class ApiKeyMiddleware:
    """Requires the key, except on the health routes and for the page's files."""

    inner: ASGIApp
    key: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in HEALTH_PATHS or self._has_key(scope):
            await self.inner(scope, receive, send)
        elif scope["path"] == "/":
            # A browser cannot send a key as it opens a URL. So the 401's body is the chat page, which holds no data
            # and asks the user for the key.
            scope[FAILURE] = Failure(401, "the page asks for the API key")
            response = page(401)
            response.headers.update(_CHALLENGE)
            await response(scope, receive, send)
        elif is_page(scope["path"]):
            await self.inner(scope, receive, send)
        else:
            message = "the API key is missing or wrong; send it as a bearer token in Authorization, or in x-api-key"
            raise HTTPException(401, message, _CHALLENGE)

    def _has_key(self, scope: Scope) -> bool:
        """Whether Authorization or x-api-key has the key. A client may fill the other header with a placeholder."""
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(hmac.compare_digest(key.encode("latin-1").strip(), os.fsencode(self.key)) for key in offered)
