"""What every HTTP request passes through: the API key, errors as JSON, counting and logging."""

import hmac
import logging
import os
import time

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from tercel.server.config import ServerConfig
from tercel.server.routes import HEALTH_PATHS, Routes
from tercel.server.static import page
from tercel.server.wire import error_response

logger = logging.getLogger("tercel")

_CLIENT_LEFT = 499  # by nginx's convention; it is counted and logged, never sent


class Gate:
    def __init__(self, routes: Routes, config: ServerConfig) -> None:
        self._routes = routes
        self._config = config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = _CLIENT_LEFT
        started = time.monotonic()
        metrics = self._routes.service.metrics if self._routes.service else None

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        if metrics:
            metrics.http_active += 1
        try:
            answer = self._routes if self._is_authorised(scope) else _challenge(scope["path"])
            await answer(scope, receive, send_noting_status)
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(error)(scope, receive, send_noting_status)
        finally:
            # The route's pattern, not the client's text, which would make series without end and could forge log lines.
            method, endpoint = scope.get("matched", ("other", "other"))
            if metrics:
                metrics.http_active -= 1
                metrics.observe_http(endpoint, method, status)
            if self._config.log_requests:
                logger.info("%s %s %d in %.3f s", method, endpoint, status, time.monotonic() - started)

    def _is_authorised(self, scope: Scope) -> bool:
        key = self._config.api_key
        if key is None or scope["path"] in HEALTH_PATHS:
            return True
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode("latin-1"), os.fsencode(key))


def _challenge(path: str) -> Response:
    """A browser cannot send the key for the page, so the page, which holds no data, is the refusal and asks for it."""
    message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
    response = page(401) if path == "/" else error_response(HTTPException(401, message))
    response.headers["WWW-Authenticate"] = "Bearer"
    return response
