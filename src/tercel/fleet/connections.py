"""The router's connections to one worker, kept for the next request.

httpx's own pool hands one idle connection to every request of a burst, and all but one then try again, which starves
the health checks. Here each connection has a pool to itself.
"""

import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cache, partial
from typing import NamedTuple

import httpx

_IDLE_SECONDS = 3  # SGLang closes an idle connection after 5
_tls_context = cache(httpx.create_ssl_context)  # slow to make


class _Idle(NamedTuple):
    connection: httpx.AsyncHTTPTransport  # it reconnects if the worker has closed it, or a reply was cut short
    expiry: float


class Connections(httpx.AsyncBaseTransport):
    """Gives each request the connection that was used last, or a new one. Keeps up to `most_idle` of them."""

    def __init__(self, most_idle: int) -> None:
        self._most_idle = most_idle
        self._idle: deque[_Idle] = deque()  # the oldest first

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        await self._close_spare()
        connection = self._idle.pop().connection if self._idle else httpx.AsyncHTTPTransport(verify=_tls_context())
        response = await connection.handle_async_request(request)  # a failure closes the connection
        assert isinstance(response.stream, httpx.AsyncByteStream)
        response.stream = _Body(response.stream, partial(self._keep, connection))
        return response

    async def aclose(self) -> None:
        self._most_idle = 0
        await self._close_spare()

    async def _keep(self, connection: httpx.AsyncHTTPTransport) -> None:
        self._idle.append(_Idle(connection, time.monotonic() + _IDLE_SECONDS))
        await self._close_spare()

    async def _close_spare(self) -> None:
        while self._idle and (len(self._idle) > self._most_idle or self._idle[0].expiry < time.monotonic()):
            await self._idle.popleft().connection.aclose()


class _Body(httpx.AsyncByteStream):
    def __init__(self, stream: httpx.AsyncByteStream, on_close: Callable[[], Awaitable[None]]) -> None:
        self._stream = stream
        self._on_close = on_close

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._stream)

    async def aclose(self) -> None:
        await self._stream.aclose()
        await self._on_close()
