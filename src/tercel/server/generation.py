"""Running a call's requests for as long as its client stays, and answering whole or as server-sent events."""

import asyncio
import logging
from collections.abc import Iterable
from typing import Any, Protocol

from starlette.types import Message, Receive, Scope, Send

from tercel.core.errors import TercelError
from tercel.core.output import Delta
from tercel.core.request import Request
from tercel.protocol.fields import Object
from tercel.server.service import Service
from tercel.server.wire import describe_error, encode_json, json_response

logger = logging.getLogger("tercel")

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Call(Protocol):
    """One HTTP request in one API's format."""

    requests: list[Request]
    stream: bool

    def push(self, deltas: Iterable[Delta]) -> list[Object]:
        """Take in deltas, and return the chunks to stream for them."""

    def last_chunks(self) -> list[Object]: ...

    def result(self) -> Any: ...


class _ClientGone(Exception):
    pass


class Generation:
    """An ASGI response.

    The engine never waits for a client. Deltas gather here while one is slow, which holds no more than a reply that is
    not streamed, and for no longer than --client-timeout.
    """

    def __init__(self, call: Call, service: Service) -> None:
        self._call = call
        self._service = service
        self._observe = service.metrics.observer(call.requests)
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
                await self._stream(send)
            else:
                while self._unfinished:
                    await self._advance()
                await json_response(self._call.result())(scope, receive, send)
        except _ClientGone:
            pass
        finally:
            watching.cancel()
            engine_client.tracker.cancel(self._call.requests, self._listen)

    async def _stream(self, send: Send) -> None:
        chunks = await self._advance()  # before the headers, so that a bad grammar is still a 400
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while self._unfinished:
                if chunks:
                    await self._send(send, {"body": _events(chunks), "more_body": True})
                chunks = await self._advance()
            chunks += self._call.last_chunks()
        except _ClientGone:
            raise
        except Exception as error:
            chunks = [{"error": describe_error(error)}]
        await self._send(send, {"body": _events(chunks) + b"data: [DONE]\n\n"})

    async def _advance(self) -> list[Object]:
        await self._changed.wait()
        self._changed.clear()
        if self._error is not None:
            raise self._error
        deltas = self._pending
        self._pending = []
        self._unfinished -= sum(delta.finish is not None for delta in deltas)
        return self._call.push(deltas)

    async def _send(self, send: Send, message: Message) -> None:
        try:
            async with asyncio.timeout(self._service.config.client_timeout):
                await send({"type": "http.response.body", **message})
        except TimeoutError:
            logger.warning("Dropped a client that stopped reading its stream (--client-timeout)")
            raise _ClientGone from None

    def _listen(self, event: Delta | TercelError) -> None:
        if isinstance(event, TercelError):
            self._error = self._error or event
        else:
            self._observe(event)
            self._pending.append(event)
        self._changed.set()

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._error = _ClientGone()
        self._changed.set()


def _events(chunks: list[Object]) -> bytes:
    return b"".join(b"data: %b\n\n" % encode_json(chunk) for chunk in chunks)
