"""Runs a call's requests for as long as its client stays, and answers whole or as server-sent events."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import TypeVar

from starlette.types import Receive, Scope, Send

from tercel.core.errors import TercelError
from tercel.core.output import Delta
from tercel.engine.tracker import EngineUnavailable
from tercel.protocol.call import HttpCall
from tercel.protocol.fields import Object
from tercel.protocol.growing_lists import encode_in_pieces
from tercel.server.bodies import wait_for_disconnect
from tercel.server.errors import FAILURE, failure_of
from tercel.server.service import Service

T = TypeVar("T")

logger = logging.getLogger("tercel")

KEEP_ALIVE_SECONDS = 15.0  # agents give up after 300 s of silence, and proxies often after 60

_HEAVY_ITEMS = 2048  # formatting this many tokens and logprobs takes milliseconds, so it is done on a thread
_BYTES_PER_SEND = 256 << 10
_EMPTY_EVENT = b"\n\n"  # not an SSE comment, since SGLang's benchmark clients parse every non-blank line as JSON
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class _ClientGone(Exception):
    """Nothing more can be sent: the client left or stopped reading, or the reply was cut off midway."""


class _Evicted(EngineUnavailable):
    """The call was ended to keep the server within its limit on held logprobs."""


class CallResponse:
    """The ASGI response to a call.

    The engine never waits for a client. While a client is slow, its deltas gather here, for at most --client-timeout.
    The per-call limits (protocol/budget.py) bound their memory, as they do for a reply that is not streamed.
    """

    def __init__(self, call: HttpCall, service: Service) -> None:
        self._call = call
        self._service = service
        self._observe = service.metrics.observer(call.requests, call.stream)
        self._unfinished = len(call.requests)
        self._pending: list[Delta] = []
        self._items = 0  # tokens and logprobs so far
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        engine_client = self._service.engine_client
        engine_client.submit(self._call.requests, self._listen)
        self._service.held_logprobs.open(self._evict)
        watching = asyncio.create_task(self._watch_client(receive))
        try:
            if self._call.stream:
                await self._stream(scope, send)
            else:
                await self._answer_whole(send)
        except _ClientGone:
            pass
        finally:
            watching.cancel()
            self._service.held_logprobs.close(self._evict)
            engine_client.tracker.cancel(self._call.requests, self._listen)
            self._error = None  # its traceback refers to us, and that cycle would keep a large reply in memory

    async def _answer_whole(self, send: Send) -> None:
        while self._unfinished:
            await self._changed.wait()
            await self._advance()
        items = self._items + sum(len(request.prompt) for request in self._call.requests[1:])  # each may be echoed
        pieces = await _off_loop_if_heavy(items, lambda: encode_in_pieces(self._call.result()))
        size = sum(map(len, pieces))
        headers = [(b"content-length", b"%d" % size), (b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send(send, pieces, is_last=True)

    async def _stream(self, scope: Scope, send: Send) -> None:
        events = await self._next_events()  # before the headers, so that a bad grammar is still a 400
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while self._unfinished:
                events = events or self._framed(self._call.keep_alive_chunks()) or [_EMPTY_EVENT]
                await self._send(send, events, is_last=False)
                events = await self._next_events()
            events += self._framed(self._call.last_chunks())
        except _ClientGone:
            raise
        except Exception as error:
            scope[FAILURE] = failure_of(error)
            events = self._framed(self._call.failure_chunks(scope[FAILURE]))
        await self._send(send, [*events, self._call.framing.end_of_stream], is_last=True)

    async def _next_events(self) -> list[bytes]:
        """Wait for server-sent events. Returns none if the call ends without any, or once a keep-alive is due."""
        events: list[bytes] = []
        keep_alive_due = asyncio.get_running_loop().time() + KEEP_ALIVE_SECONDS
        with contextlib.suppress(TimeoutError):
            while self._unfinished and not events:
                async with asyncio.timeout_at(keep_alive_due):  # excludes `_advance`, which must not be cancelled
                    await self._changed.wait()
                events = await self._advance()
        return events

    async def _advance(self) -> list[bytes]:
        """Take the deltas that have gathered, and return their server-sent events."""
        self._changed.clear()
        if self._error is not None:
            raise self._error
        deltas = self._pending
        self._pending = []
        self._unfinished -= sum(delta.finish is not None for delta in deltas)
        items = sum(len(delta.token_ids) + _count_logprobs(delta) for delta in deltas)
        self._items += items
        return await _off_loop_if_heavy(items, lambda: self._framed(self._call.push(deltas)))

    def _framed(self, chunks: list[Object]) -> list[bytes]:
        return list(map(self._call.framing.frame, chunks))

    async def _send(self, send: Send, pieces: list[bytes], is_last: bool) -> None:
        """Send the bytes in parts, so that no copy is large and --client-timeout applies to each part separately."""
        parts = _regrouped(pieces)
        part = next(parts)
        for following in parts:
            await self._send_part(send, part, is_last=False)
            await asyncio.sleep(0)
            if isinstance(self._error, _ClientGone | _Evicted):  # an error cannot be sent in the middle of JSON
                raise _ClientGone
            part = following
        await self._send_part(send, part, is_last)

    async def _send_part(self, send: Send, body: bytes, is_last: bool) -> None:
        try:
            async with asyncio.timeout(self._service.config.client_timeout):
                await send({"type": "http.response.body", "body": body, "more_body": not is_last})
        except TimeoutError:
            logger.warning("Dropped a client that stopped reading its stream (--client-timeout)")
            raise _ClientGone from None

    def _listen(self, outcome: Delta | TercelError) -> None:
        if isinstance(outcome, TercelError):
            self._error = self._error or outcome
        else:
            self._observe(outcome)
            self._pending.append(outcome)
            if count := _count_logprobs(outcome):
                self._service.held_logprobs.add(self._evict, count)
        self._changed.set()

    def _evict(self) -> None:
        logger.warning("Ended the call with the most logprobs, because the open calls have too many")
        self._error = _Evicted("the open calls have too many logprobs, and this one has the most; try again later")
        self._changed.set()

    async def _watch_client(self, receive: Receive) -> None:
        await wait_for_disconnect(receive)
        self._error = _ClientGone()
        self._changed.set()


async def _off_loop_if_heavy(items: int, write: Callable[[], T]) -> T:
    return write() if items < _HEAVY_ITEMS else await asyncio.to_thread(write)


def _count_logprobs(delta: Delta) -> int:
    """Count a delta's logprobs, alternatives included.

    Every position is taken to be as wide as the last. The first will not do, since a prompt's has no alternatives.
    """
    count = 0
    for positions in (delta.prompt_logprobs, delta.logprobs):
        if positions:
            count += len(positions) * (1 + len(positions[-1].top) + len(positions[-1].requested))
    return count


def _regrouped(pieces: list[bytes]) -> Iterator[bytes]:
    """The same bytes in parts of about `_BYTES_PER_SEND`. There is at least one."""
    part = bytearray()
    for piece in pieces:
        for start in range(0, len(piece), _BYTES_PER_SEND):
            if len(part) >= _BYTES_PER_SEND:
                yield bytes(part)
                part.clear()
            part += piece[start : start + _BYTES_PER_SEND]
    yield bytes(part)
