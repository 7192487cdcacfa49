"""JSON bodies in and out of HTTP."""

import asyncio
import contextlib
import math
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive

from tercel.core.reading import Reading, SlowBody
from tercel.engine.tracker import EngineUnavailable
from tercel.protocol.extensions import salt_of
from tercel.protocol.fields import Object
from tercel.protocol.json_body import decode_body
from tercel.server.config import ServerConfig

T = TypeVar("T")

_SMALL_BODY = 16 << 10
# Bodies that are not small may together take this many times --max-request-bytes, and never less than these bytes.
_LARGEST_BODIES_HELD = 16
_LEAST_BYTES_HELD = 16 << 20
# Bodies are parsed and tokenised on threads, so that they delay no stream: even a small body may hold a slow schema.
# Each size class has its own threads, so that a chat never waits for a huge batch. The larger classes have one thread
# each, because the tokenizer needs about a hundred times a text's size in memory.
_READERS_BY_SIZE = {
    _SMALL_BODY: ThreadPoolExecutor(4, "tercel-small-reader"),
    512 << 10: ThreadPoolExecutor(1, "tercel-reader"),
    math.inf: ThreadPoolExecutor(1, "tercel-large-reader"),
}
_SLOW_READER = ThreadPoolExecutor(1, "tercel-slow-reader")  # for bodies of any size whose schemas turn out to be slow


class _HeldBody:
    """Buffers a body until it has been parsed, within a limit on the bytes of all such buffers.

    Only received bytes count, so a client cannot reserve the room by declaring a large Content-Length.
    """

    _total = 0  # bytes of all the bodies that this process holds, not counting small bodies

    def __init__(self, config: ServerConfig) -> None:
        self.data = bytearray()
        self._most = max(_LARGEST_BODIES_HELD * config.max_request_bytes, _LEAST_BYTES_HELD)
        self._counted = 0

    def add(self, part: bytes) -> None:
        size = len(self.data) + len(part)
        if size >= _SMALL_BODY:
            if _HeldBody._total - self._counted + size > self._most:
                raise EngineUnavailable("too many large bodies are waiting to be read; try again later")
            _HeldBody._total += size - self._counted
            self._counted = size
        self.data += part

    def release(self) -> None:
        _HeldBody._total -= self._counted
        self.data = bytearray()  # a cancelled job stays in its thread's queue, and refers to this object


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


async def read_body(request: Request, config: ServerConfig, read: Callable[[Object], T]) -> T:
    """Receive a JSON object, whatever content type the request declares, and return what `read` makes of it."""
    body = _HeldBody(config)
    try:
        await _receive(request, config, body)
        return await _read_while_wanted(request, body, read)
    finally:
        body.release()


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _receive(request: Request, config: ServerConfig, body: _HeldBody) -> None:
    too_large = HTTPException(413, f"the body is larger than {config.max_request_bytes} bytes (--max-request-bytes)")
    if int(request.headers.get("content-length", 0)) > config.max_request_bytes:
        raise too_large
    try:
        async with asyncio.timeout(config.client_timeout):
            async for part in request.stream():
                if len(body.data) + len(part) > config.max_request_bytes:
                    raise too_large
                body.add(part)
    except TimeoutError:
        raise HTTPException(408, f"the body did not arrive in {config.client_timeout:g} seconds") from None


async def _read_while_wanted(request: Request, body: _HeldBody, read: Callable[[Object], T]) -> T:
    """Decode the body and run `read` on a thread. Raises `ClientDisconnect` if the client leaves first."""
    readers = next(readers for size, readers in _READERS_BY_SIZE.items() if len(body.data) < size)
    left = threading.Event()

    def attempt(must_be_quick: bool) -> T:
        values = decode_body(body.data)
        with Reading(salt_of(values), left, must_be_quick).as_current():
            return read(values)

    async def read_off_loop() -> T:
        with contextlib.suppress(SlowBody):
            return await asyncio.wrap_future(readers.submit(attempt, must_be_quick=True))
        return await asyncio.wrap_future(_SLOW_READER.submit(attempt, must_be_quick=False))

    reading = asyncio.create_task(read_off_loop())
    leaving = asyncio.create_task(wait_for_disconnect(request.receive))
    leaving.add_done_callback(lambda _: reading.cancel())
    try:
        return await reading
    except asyncio.CancelledError:
        left.set()
        if leaving.done():
            raise ClientDisconnect from None
        raise
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # the frames hold the decoded body, in a cycle with the future
        raise
    finally:
        leaving.cancel()
