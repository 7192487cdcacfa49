"""Helpers for showing an answer on a terminal: escaping its control characters, and timing its tokens."""

import time

from tercel.core.output import Delta

# All of C0 and C1 but the tab and the line feed. A carriage return would let later text cover earlier text.
_CONTROLS = [*range(0x09), *range(0x0B, 0x20), *range(0x7F, 0xA0)]
_HARMLESS = {code: f"\\x{code:02x}" for code in _CONTROLS} | {ord("\r"): ""}


def harmless(text: str) -> str:
    """The text with its control characters spelled out. Each is replaced alone, so a stream may be cut anywhere."""
    return text.translate(_HARMLESS)


class Stopwatch:
    """Times the tokens of one answer."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._arrivals: list[float] = []

    def add(self, delta: Delta) -> None:
        self._arrivals += [time.perf_counter()] * len(delta.token_ids)

    def summary(self) -> str:
        arrivals = self._arrivals
        summary = f"{len(arrivals)} tokens"
        if arrivals:
            summary += f", the first after {arrivals[0] - self._started:.2f} s"
        if len(set(arrivals)) > 1:
            summary += f"; {(len(arrivals) - 1) / (arrivals[-1] - arrivals[0]):.1f} tokens/s"
        return summary
