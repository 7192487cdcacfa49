"""JSON bodies in and out of HTTP."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tercel.core.errors import RequestError
from tercel.protocol.fields import Object, read_object
from tercel.server.config import ServerConfig

T = TypeVar("T")

_LARGE_BODY = 16 * 1024
# Bodies are read off the event loop, so that they delay no stream: even a small one may hold a slow schema. Large ones
# are read apart and one at a time, because the tokenizer needs about a hundred times a text's size in memory.
_SMALL_BODY_READERS = ThreadPoolExecutor(4, "tercel-small-reader")
_LARGE_BODY_READER = ThreadPoolExecutor(1, "tercel-reader")


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


async def read_body(request: Request, config: ServerConfig, read: Callable[[Object], T]) -> T:
    """Receive a JSON object, whatever content type the request declares, and return what `read` makes of it."""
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
    readers = _SMALL_BODY_READERS if len(body) < _LARGE_BODY else _LARGE_BODY_READER
    return await asyncio.get_running_loop().run_in_executor(readers, _parse, body, read)


def _parse(body: bytearray, read: Callable[[Object], T]) -> T:
    try:
        return read(read_object("the body", msgspec.json.decode(body.decode("utf-8-sig"))))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"the body is not valid JSON in UTF-8: {error}") from None
    except RecursionError:
        raise RequestError("the body is nested too deeply") from None
