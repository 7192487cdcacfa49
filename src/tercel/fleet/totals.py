"""The load of a whole fleet, from what each worker reports of its own."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from tercel.core.output import Load

# The fields of `Load` that count since an engine's start. The others describe the present.
_COUNTERS = (
    *("generated_tokens", "prefilled_tokens", "evicted_tokens", "retractions", "dropped_disk_writes"),
    *("verify_count", "proposed_drafts", "accepted_drafts", "decode_seconds", "plain_decode_seconds"),
)


class FleetTotals:
    """Starts from the counters of the first workers, and then adds what each worker does while it is watched.

    A plain sum of their counters would fall when a worker leaves, and jump by its whole history when one joins.
    """

    def __init__(self) -> None:
        self._counted: dict[str, Any] = dict.fromkeys(_COUNTERS, 0)
        self._last_loads: dict[str, Load] = {}
        self._has_started = False

    def update(self, loads: Mapping[str, Load]) -> Load:
        """Take in the latest load of each ready worker, by URL, and return the fleet's."""
        for url, load in loads.items():
            last = self._last_loads.get(url, load)
            has_restarted = any(getattr(load, name) < getattr(last, name) for name in _COUNTERS)
            counts_whole = has_restarted or not self._has_started
            for name in _COUNTERS:
                self._counted[name] += getattr(load, name) - (0 if counts_whole else getattr(last, name))
            self._last_loads[url] = load
        self._has_started = True
        present = Load.total([asdict(load) for load in loads.values()])
        return replace(present, **self._counted)

    def forget(self, url: str) -> None:
        self._last_loads.pop(url, None)
