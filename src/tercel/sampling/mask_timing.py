"""Bounds the time that the engine's thread gives to a grammar's masks."""

import threading
import time

from tercel.core.deadline import Deadline

LONGEST_PAUSE = 0.1  # seconds
_SECONDS_PER_MASK = 0.002
_SHARE_OF_TIME = 0.25
_TICK = 0.02
_IDLE_TICKS = 250


class Allowance:
    """A token bucket of the seconds that the engine may spend on masks. All requests with one grammar share it.

    It refills by a fixed amount for each mask, and with the time between masks, since a slow model can afford slower
    masks.
    """

    def __init__(self) -> None:
        self.seconds = LONGEST_PAUSE
        self._updated = time.monotonic()

    def earn(self) -> None:
        now = time.monotonic()
        self.seconds = min(self.seconds + _SECONDS_PER_MASK + _SHARE_OF_TIME * (now - self._updated), LONGEST_PAUSE)
        self._updated = now

    def spend(self) -> float:
        """Deduct the time since `earn`, and return that time."""
        spent = time.monotonic() - self._updated
        self.seconds = max(self.seconds - spent, 0.0)
        self._updated += spent
        return spent


class Watchdog:
    """Expires deadlines from one polling thread. A timer for each deadline would cost more than most masks do."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._due: dict[Deadline, float] = {}
        self._ticks_left = 0  # until the thread ends

    def watch(self, deadline: Deadline) -> None:
        with self._lock:
            self._due[deadline] = time.monotonic() + deadline.seconds
            if not self._ticks_left:
                threading.Thread(target=self._tick, name="mask-watchdog", daemon=True).start()
            self._ticks_left = _IDLE_TICKS

    def meet(self, deadline: Deadline) -> None:
        """Stop watching a deadline whose work has ended. Raises `RequestError` if the deadline had expired."""
        with self._lock:
            del self._due[deadline]
        deadline.meet()

    def _tick(self) -> None:
        while True:
            time.sleep(_TICK)
            with self._lock:
                for deadline, due in self._due.items():
                    if time.monotonic() > due:
                        deadline.expire()
                if not self._due:
                    self._ticks_left -= 1
                if not self._ticks_left:
                    return
