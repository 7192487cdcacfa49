"""Lets a long task on another thread use the cores only when the engine can spare them."""

import threading
import time

_IDLE_SECONDS = 1.0  # a shorter pause is likely a gap between one client's requests
_BUSY_SHARE = 0.02  # the task's share of the time while the engine is never idle
_FIRST_PIECE_SECONDS = 1.0  # the assumed length of a piece of work, until one has been timed
_POLL_SECONDS = 0.1


class Stopped(Exception):
    """The engine has closed."""


class SpareTime:
    """The engine's thread reports its steps. The task calls `wait` before each piece of its work."""

    def __init__(self) -> None:
        self._stopped = threading.Event()
        self._idle_since: float | None = time.monotonic()  # None during a step
        self._piece_started: float | None = None

    def begin_step(self) -> None:
        self._idle_since = None

    def end_step(self) -> None:
        self._idle_since = time.monotonic()

    def stop(self) -> None:
        self._stopped.set()

    def wait(self) -> None:
        """Return once the engine is idle, or has had its share of the time. Raises `Stopped` after `stop`."""
        now = time.monotonic()
        last_piece = _FIRST_PIECE_SECONDS if self._piece_started is None else now - self._piece_started
        due = now + last_piece / _BUSY_SHARE
        while not (self._stopped.is_set() or self.is_idle() or time.monotonic() >= due):
            self._stopped.wait(_POLL_SECONDS)
        if self._stopped.is_set():
            raise Stopped
        self._piece_started = time.monotonic()

    def is_idle(self) -> bool:
        since = self._idle_since
        return since is not None and time.monotonic() - since >= _IDLE_SECONDS
