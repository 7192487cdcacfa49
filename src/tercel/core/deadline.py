"""A limit on the time of work that another thread or process does."""

import threading
from collections.abc import Callable

from tercel.core.errors import RequestError


class Deadline:
    """Expires on `expire`, or `seconds` into a `with` block. It cannot expire after `meet` or the block's end."""

    def __init__(self, seconds: float, work: str) -> None:
        self.seconds = seconds
        self.expired = False
        self._work = work
        self._is_met = False
        self._stops: list[Callable[[], object]] = []
        self._lock = threading.Lock()

    def __enter__(self) -> "Deadline":
        self._timer = threading.Timer(self.seconds, self.expire)
        self._timer.daemon = True
        self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        self.meet()

    def expire(self) -> None:
        with self._lock:
            if self._is_met or self.expired:
                return
            self.expired = True
        for stop in self._stops:
            stop()

    def on_expiry(self, stop: Callable[[], object]) -> None:
        """Call `stop` when the deadline expires, or now if it has."""
        with self._lock:
            if not self.expired:
                self._stops.append(stop)
                return
        stop()

    def meet(self) -> None:
        """Mark the work as finished. Raises `RequestError` if the deadline has already expired."""
        with self._lock:
            self._is_met = True
        self.check()

    def check(self) -> None:
        if self.expired:
            raise RequestError(f"{self._work} took more than {self.seconds:g} seconds")
