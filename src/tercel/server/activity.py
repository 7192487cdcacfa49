"""The log's periodic line about a busy server."""

import logging

from tercel.engine.tracker import RequestTracker

logger = logging.getLogger("tercel")

INTERVAL_SECONDS = 10


class ActivityLog:
    """Logs the engine's recent work and its state.

    `report` is called by a timer, not after each step, because one step of a long prefill can outlast an interval.
    """

    def __init__(self, tracker: RequestTracker) -> None:
        self.new_requests = 0  # since the last report; health probes are not counted
        self._tracker = tracker
        self._last_load = tracker.load
        self._was_open = False

    def report(self) -> None:
        """Log what was done since the last report, unless no client had a request open."""
        was_busy = self._was_open or self.new_requests > 0
        if was_busy:
            logger.info("Last %d s: %s. Now: %s", INTERVAL_SECONDS, self._work(), self._state())
        self.new_requests = 0
        self._last_load = self._tracker.load
        self._was_open = was_busy and len(self._tracker) > 0

    def _work(self) -> str:
        before = self._last_load
        now = self._tracker.load

        def growth(total: str) -> int:
            return max(int(getattr(now, total) - getattr(before, total)), 0)  # a fleet's totals fall if a worker leaves

        words = f"{self.new_requests} new requests, {growth('prefilled_tokens')} tokens prefilled"
        words += f", {growth('generated_tokens')} generated"
        if passes := growth("verify_count"):
            speedup = now.speedup_since(before)
            gain = f", about {speedup:.2f}x plain speed" if speedup else ""
            words += f" ({1 + growth('accepted_drafts') / passes:.2f} a pass{gain})"
        if retractions := growth("retractions"):
            words += f", {retractions} retractions"
        return words

    def _state(self) -> str:
        load = self._tracker.load
        pool = max(load.held_tokens + load.evictable_tokens + load.free_tokens, 1)
        words = f"{load.running} running, {max(len(self._tracker) - load.running, 0)} waiting"
        if load.prefill_backlog:
            words += f", {load.prefill_backlog} tokens to prefill"
        words += f", KV pool {load.held_tokens / pool:.0%} held and {load.evictable_tokens / pool:.0%} cached"
        if load.disk_bytes:
            words += f", {load.disk_bytes / 1e9:.2f} GB on disk"
        return words
