"""JSON in and out of HTTP, and errors as responses."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tercel.core.errors import RequestError
from tercel.engine.tracker import EngineUnavailable
from tercel.protocol.fields import Fields, Object
from tercel.server.config import ServerConfig

T = TypeVar("T")
logger = logging.getLogger("tercel")

_LARGE_BODY = 16 * 1024
# Large bodies are read off the event loop, one at a time: they then delay no stream and no small request, and the
# tokenizer, which needs about a hundred times a text's size, holds one of them at most.
_LARGE_BODY_READER = ThreadPoolExecutor(1, "tercel-reader")

encode_json = msgspec.json.Encoder().encode


def json_response(content: Any, status: int = 200) -> Response:
    return Response(encode_json(content), status, media_type="application/json")


async def read_body(request: Request, config: ServerConfig, read: Callable[[Fields], T]) -> T:
    """Receive a JSON object, whatever its declared type, and pass it to `read`."""
    too_large = HTTPException(413, f"the body is larger than {config.max_request_bytes} bytes (--max-request-bytes)")
    if int(request.headers.get("content-length", 0)) > config.max_request_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(config.client_timeout):
            async for part in request.stream():
                body += part
                if len(body) > config.max_request_bytes:
                    raise too_large
    except TimeoutError:
        raise HTTPException(408, f"the body did not arrive in {config.client_timeout:g} seconds") from None
    if len(body) < _LARGE_BODY:
        return _parse(body, read)
    return await asyncio.get_running_loop().run_in_executor(_LARGE_BODY_READER, _parse, body, read)


def _parse(body: bytearray, read: Callable[[Fields], T]) -> T:
    try:
        return read(Fields(msgspec.json.decode(body.decode("utf-8-sig"))))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"the body is not valid JSON in UTF-8: {error}") from None
    except RecursionError:
        raise RequestError("the body is nested too deeply") from None


def describe_error(error: Exception) -> Object:
    """OpenAI's error object, with SGLang's extra keys."""
    if isinstance(error, HTTPException):
        status = error.status_code
        message = error.detail
    elif isinstance(error, RequestError | EngineUnavailable):
        status = 400 if isinstance(error, RequestError) else 503
        message = str(error)
    else:
        logger.error("A request failed through a bug in Tercel", exc_info=error)
        status = 500
        message = "an internal error, which the server's log describes"
    kind = HTTPStatus(status).phrase.replace(" ", "") + "Error"
    return {"message": message, "type": kind, "param": None, "code": status, "retryable": status == 503}


def error_response(error: Exception) -> Response:
    """SGLang's clients look for the message at the top level, and OpenAI's under `error`."""
    details = describe_error(error)
    response = json_response({"object": "error", **details, "error": details}, details["code"])
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    elif details["retryable"]:
        response.headers["Retry-After"] = "1"
    return response
