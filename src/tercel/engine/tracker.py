"""The caller's side of an engine: which caller waits for which request."""

import threading
from collections import deque
from collections.abc import Callable, Iterable

from tercel.core.errors import RequestError, TercelError
from tercel.core.messages import Command, Update
from tercel.core.output import Delta, Load
from tercel.core.request import Request


class EngineUnavailable(TercelError):
    """The engine is starting, stopping, overloaded or dead. The same request may succeed later or elsewhere."""


Listener = Callable[[Delta | TercelError], None]

_REMEMBERED_HAND_OFFS = 4096


class RequestTracker:
    """Delivers each request's deltas to its listener, ending in one with `finish` or in an error. Thread-safe.

    A request stays open until the engine has finished it, even if nobody listens, so that its id is not reused early.
    """

    def __init__(self, send: Callable[[Command], None], load: Load) -> None:
        self.load = load
        self.failure: str | None = None
        self._send = send
        self._lock = threading.RLock()  # the garbage collector may close an abandoned stream at any point
        self._listeners: dict[str, Listener] = {}
        self._handed_off: deque[str] = deque(maxlen=_REMEMBERED_HAND_OFFS)  # ended, but their pages may be held
        self._flushes: deque[Callable[[bool], None]] = deque()

    def __len__(self) -> int:
        return len(self._listeners)

    def submit(self, requests: list[Request], listener: Listener) -> None:
        with self._lock:
            self._check_alive()
            for request in requests:
                if request.rid in self._listeners:
                    raise RequestError(f"rid {request.rid!r} is already in use")
            self._listeners.update((request.rid, listener) for request in requests)
            self._send(Command(add=requests))

    def cancel(self, requests: Iterable[Request], listener: Listener) -> None:
        """Abort those of these requests that are still open. A later request that reuses an id is left alone."""
        with self._lock:
            self._abort([request.rid for request in requests if self._listeners.get(request.rid) == listener])

    def abort_prefix(self, prefix: str) -> None:
        """Abort the requests whose ids start with `prefix`, and withdraw the hand-offs that such requests have left."""
        with self._lock:
            self._abort([rid for rid in (*self._listeners, *self._handed_off) if rid.startswith(prefix)])

    def flush_cache(self, report: Callable[[bool], None]) -> None:
        with self._lock:
            self._check_alive()
            self._flushes.append(report)
            self._send(Command(flush_cache=True))

    def still_saving(self) -> bool:
        """Whether the engine has pages left to write to --prompt-cache-dir. Poll this before ending its process."""
        with self._lock:
            saving = self.failure is None and self.load.pending_disk_writes > 0
            if saving:
                self._send(Command())  # an idle engine reports its load only when asked
            return saving

    def deliver(self, update: Update) -> None:
        with self._lock:
            if self.failure is not None:
                return
            self.load = update.load
            for delta in update.deltas:
                listener = self._listeners.pop(delta.rid) if delta.finish else self._listeners[delta.rid]
                if delta.hand_off:
                    self._handed_off.append(delta.rid)
                if delta.finish and delta.finish.reason == "error":
                    listener(RequestError(delta.finish.message))
                else:
                    listener(delta)
            for outcome in update.flushed:
                self._flushes.popleft()(outcome)

    def reject(self, rid: str, error: TercelError) -> None:
        """End one request with an error."""
        with self._lock:
            self._listeners.pop(rid)(error)

    def fail(self, reason: str, cause: BaseException | None = None) -> None:
        """End every open request with an error, and refuse new ones."""
        with self._lock:
            self.failure = self.failure or reason
            while self._listeners:
                error = EngineUnavailable(reason)
                error.__cause__ = cause
                self._listeners.popitem()[1](error)
            while self._flushes:
                self._flushes.popleft()(False)

    def _abort(self, rids: list[str]) -> None:
        if rids:
            self._send(Command(abort=rids))

    def _check_alive(self) -> None:
        if self.failure is not None:
            raise EngineUnavailable(self.failure)
