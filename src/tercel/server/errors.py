"""From an exception to what the client is told."""

import logging

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from tercel.core.errors import ContextLengthExceeded, RequestError
from tercel.engine.tracker import EngineUnavailable
from tercel.protocol.call import Failure, Framing
from tercel.server.bodies import json_response

logger = logging.getLogger("tercel")

FAILURE = "tercel.failure"  # a key of the ASGI scope: the `Failure` that the client was told of, for the log


def failure_of(error: Exception) -> Failure:
    """The status and message for an error. An unexpected error is logged, and its text is kept from the client."""
    if isinstance(error, HTTPException):
        return Failure(error.status_code, error.detail)
    if isinstance(error, ContextLengthExceeded):
        return Failure(400, str(error), error.code, error.prompt_tokens, error.limit)
    if isinstance(error, RequestError):
        return Failure(400, str(error))
    if isinstance(error, EngineUnavailable):
        return Failure(503, str(error))
    logger.error("A request failed through a bug in Tercel", exc_info=error)
    return Failure(500, "an internal error, which the server's log describes")


def error_response(error: Exception, framing: Framing, scope: Scope) -> Response:
    failure = scope[FAILURE] = failure_of(error)
    response = json_response(framing.error_body(failure), failure.status)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    elif failure.retryable:
        response.headers["Retry-After"] = "1"
    return response
