"""Recent speed and acceptance, from the totals in an engine's successive `Load`s."""

import time

from tercel.core.output import Load

_INTERVAL_SECONDS = 2.0


class Rates:
    """Rates over the last interval. An idle engine has no throughput, and keeps the acceptance of its last work."""

    def __init__(self, load: Load) -> None:
        self.load = load
        self.throughput = 0.0
        self.accept_length = 0.0
        self.accept_rate = 0.0
        self.speedup = 0.0
        self._start_load = load
        self._start_time = time.monotonic()

    def observe(self, load: Load) -> None:
        now = time.monotonic()
        if _is_idle(self.load):
            self._start_load = self.load
            self._start_time = now
        self.load = load
        start = self._start_load
        seconds = now - self._start_time
        if not _is_idle(load) and seconds < _INTERVAL_SECONDS:
            return
        self.throughput = 0.0 if _is_idle(load) else (load.generated_tokens - start.generated_tokens) / seconds
        passes = load.verify_count - start.verify_count
        if passes:
            accepted = load.accepted_drafts - start.accepted_drafts
            self.accept_length = 1 + accepted / passes
            self.accept_rate = accepted / max(load.proposed_drafts - start.proposed_drafts, 1)
        self.speedup = load.speedup_since(start) or self.speedup
        self._start_load = load
        self._start_time = now


def _is_idle(load: Load) -> bool:
    return not (load.running or load.waiting)
