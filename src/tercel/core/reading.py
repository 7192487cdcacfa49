"""The context in which a request's body is parsed and checked. Only the server sets one."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tercel.core.errors import RequestError

_current: ContextVar["Reading"] = ContextVar("reading")


class SlowBody(Exception):
    """Checking this body is slow. The server starts again on a separate thread, so that other bodies do not wait."""


@dataclass(slots=True)
class Reading:
    """One attempt to read a body."""

    salt: Hashable = None  # bodies with different salts share no cache, since a reply's timing reveals a hit
    client_left: threading.Event = field(default_factory=threading.Event)
    must_be_quick: bool = False  # if set, a slow check raises `SlowBody`
    schemas_started: float | None = None  # when the first check of an uncached JSON schema began

    @contextmanager
    def as_current(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


def current_reading() -> Reading:
    return _current.get(None) or Reading()


def stop_if_abandoned() -> None:
    """Raise `RequestError` if the client has disconnected. Call this in each loop whose length the client chooses."""
    reading = _current.get(None)
    if reading is not None and reading.client_left.is_set():
        raise RequestError("the client has left")
