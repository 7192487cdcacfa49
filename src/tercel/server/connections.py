"""Keeps connections within the limit on open files, and closes those that never send a request."""

import asyncio
import logging
from collections import OrderedDict
from dataclasses import dataclass
from itertools import chain
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from tercel.engine.tracker import EngineUnavailable
from tercel.server.app import App
from tercel.server.errors import error_response
from tercel.server.open_files import NEWCOMERS
from tercel.server.routes import HEALTH_PATHS

logger = logging.getLogger("tercel")


class ConnectionLimits:
    """One server's limits, and its idle connections in two groups, each ordered with the longest idle first."""

    def __init__(self, most: int, header_timeout: float) -> None:
        self.most = most
        self.header_timeout = header_timeout
        self.unused: OrderedDict[LimitedProtocol, None] = OrderedDict()  # yet to send their first request
        self.between_requests: OrderedDict[LimitedProtocol, None] = OrderedDict()

    def least_needed(self) -> "LimitedProtocol":
        """The idle connection to close to make room for a new one.

        During a flood of unused connections only those are closed, so that real clients keep theirs. A connection
        with unsent bytes is skipped, because closing it would not free its file until they are sent.
        """
        is_flood = len(self.unused) > NEWCOMERS
        idle = chain(() if is_flood else self.between_requests, self.unused)
        return next(each for each in idle if not each.transport.get_write_buffer_size())


class LimitedProtocol(H11Protocol):
    """Uvicorn's connection, with a limit on connections and a timeout for headers. h11 already limits their size."""

    def __init__(self, limits: ConnectionLimits, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limits = limits
        self._header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._limits.unused[self] = None
        self._await_headers()
        if len(self.connections) > self._limits.most:
            logger.warning("Closed an idle connection, because %d are open (ulimit -n)", self._limits.most)
            self._limits.least_needed()._close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_idleness()
        super().connection_lost(exc)

    def handle_events(self) -> None:
        super().handle_events()
        if self.cycle is not None and not self.cycle.response_complete:
            self._end_idleness()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self in self._limits.between_requests:  # any received byte cancels uvicorn's keep-alive timeout
            self._await_headers()

    def on_response_complete(self) -> None:
        self._limits.between_requests[self] = None
        super().on_response_complete()

    def _await_headers(self) -> None:
        if self._header_timer is None:
            self._header_timer = self.loop.call_later(self._limits.header_timeout, self._close)

    def _end_idleness(self) -> None:
        self._limits.unused.pop(self, None)
        self._limits.between_requests.pop(self, None)
        if self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None

    def _close(self) -> None:
        self._end_idleness()
        self.transport.close()


@dataclass
class BusyMiddleware:
    """Refuses requests before they hold every connection, so that a health probe always finds one."""

    inner: ASGIApp
    app: App
    most: int
    in_progress: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.in_progress >= self.most and scope["path"] not in HEALTH_PATHS:
            logger.warning("Refused a request, because %d are in progress (ulimit -n)", self.in_progress)
            refusal = EngineUnavailable("too many requests are in progress; try again later")
            await error_response(refusal, self.app.framing_for(scope), scope)(scope, receive, send)
            return
        self.in_progress += 1
        try:
            await self.inner(scope, receive, send)
        finally:
            self.in_progress -= 1
