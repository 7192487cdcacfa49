"""Runs a call's requests for as long as its client stays, and answers whole or as server-sent events."""

import asyncio
import contextlib
import logging

from starlette.types import Receive, Scope, Send

from tercel.core.errors import TercelError
from tercel.core.output import Delta
from tercel.protocol.call import HttpCall
from tercel.protocol.fields import Object
from tercel.server.bodies import json_response
from tercel.server.errors import FAILURE, failure_of
from tercel.server.service import Service

logger = logging.getLogger("tercel")

KEEP_ALIVE_SECONDS = 15.0  # agents give up after 300 s of silence, and proxies often after 60

_EMPTY_EVENT = b"\n\n"  # not a comment: SGLang's benchmark clients parse every line that is not blank as JSON
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class _ClientGone(Exception):
    pass


class CallResponse:
    """The ASGI response to a call.

    The engine never waits for a client. While a client is slow, its deltas gather here, for at most --client-timeout.
    They take no more memory than a reply that is not streamed.
    """

    def __init__(self, call: HttpCall, service: Service) -> None:
        self._call = call
        self._service = service
        self._observe = service.metrics.observer(call.requests, call.stream)
        self._unfinished = len(call.requests)
        self._pending: list[Delta] = []
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        engine_client = self._service.engine_client
        engine_client.submit(self._call.requests, self._listen)
        watching = asyncio.create_task(self._watch_client(receive))
        try:
            if self._call.stream:
                await self._stream(scope, send)
            else:
                while self._unfinished:
                    await self._advance()
                await json_response(self._call.result())(scope, receive, send)
        except _ClientGone:
            pass
        finally:
            watching.cancel()
            engine_client.tracker.cancel(self._call.requests, self._listen)

    async def _stream(self, scope: Scope, send: Send) -> None:
        chunks = await self._next_chunks()  # before the headers, so that a bad grammar is still a 400
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while self._unfinished:
                await self._send(send, chunks or self._call.keep_alive_chunks(), is_last=False)
                chunks = await self._next_chunks()
            chunks += self._call.last_chunks()
        except _ClientGone:
            raise
        except Exception as error:
            scope[FAILURE] = failure_of(error)
            chunks = self._call.failure_chunks(scope[FAILURE])
        await self._send(send, chunks, is_last=True)

    async def _next_chunks(self) -> list[Object]:
        """Wait for chunks. Returns none if the call ends without any, or once a keep-alive is due."""
        chunks: list[Object] = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                while self._unfinished and not chunks:
                    chunks = await self._advance()
        return chunks

    async def _advance(self) -> list[Object]:
        """Wait for deltas, and return their chunks."""
        await self._changed.wait()
        self._changed.clear()
        if self._error is not None:
            raise self._error
        deltas = self._pending
        self._pending = []
        self._unfinished -= sum(delta.finish is not None for delta in deltas)
        return self._call.push(deltas)

    async def _send(self, send: Send, chunks: list[Object], is_last: bool) -> None:
        framing = self._call.framing
        body = b"".join(map(framing.frame, chunks))
        if is_last:
            body += framing.end_of_stream
        elif not chunks:
            body = _EMPTY_EVENT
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
        self._changed.set()

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._error = _ClientGone()
        self._changed.set()
