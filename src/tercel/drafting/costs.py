"""The cost model of both planners and of the time budget: measured at start-up, and corrected by every real pass."""

import random
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tercel.core.step import Step
from tercel.models.base import Model
from tercel.models.executor import Executor

Clock: TypeAlias = Callable[[], float]

_ROW_COUNTS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96)
_EXPERT_ROW_COUNTS = (1, 2, 4, 8, 16, 32, 80, 192)  # more rows reach more experts, so the curve's knee comes late
_PAST_THE_KNEE = 2.5  # times the cost of reading every weight; from there on, cost is proportional to rows
_SECOND_SWEEP_WITHIN = 0.25  # seconds
_PROBE_ROWS = 16
_PROBE_CONTEXT = 1024
_TABLE_ROWS = 512
_COMMON_TOKENS = 8192  # tokenizers number their tokens from frequent to rare, roughly


class CostCurve:
    """What a model's pass, or a GPU's whole round, costs:

        seconds = load * (table[rows] + read * context tokens + pair * (row, context token) pairs)

    `load` follows other work on the machine within a few passes. The table learns slowly, at the row counts that are
    used, and so finds the steps at a kernel's tile edges.
    """

    def __init__(self, seconds: Mapping[int, float], read: float = 0.0, pair: float = 0.0) -> None:
        rows = np.arange(_TABLE_ROWS + 1)
        last = max(seconds)
        measured = np.interp(rows, list(seconds), list(seconds.values()))
        self._learned = np.where(rows > last, seconds[last] * rows / last, measured)
        self._table = _monotonic(self._learned)
        self._read = read
        self._pair = pair
        self._load = 1.0

    def seconds(self, rows: int, context: int = 0, pairs: float = 0) -> float:
        weights = self._table[rows] if rows <= _TABLE_ROWS else self._table[-1] * rows / _TABLE_ROWS
        return self._load * (float(weights) + self._read * context + self._pair * pairs)

    def plain_seconds_per_token(self, requests: int, context: int) -> float:
        """What a token costs when these requests decode together, each with one row."""
        return self.seconds(requests, context, context) / requests

    def extra_seconds(self, rows: int, count: int, context_per_row: float) -> NDArray[np.float64]:
        """What 0, 1, ... `count` more rows add to a pass of `rows`."""
        more = np.arange(count + 1)
        if rows + count <= _TABLE_ROWS:
            weights = self._table[rows : rows + count + 1] - self._table[rows]
        else:
            weights = more * (self._table[-1] / _TABLE_ROWS)
        extra: NDArray[np.float64] = self._load * (weights + more * (self._pair * context_per_row))
        return extra

    def observe(self, rows: int, context: int, pairs: float, seconds: float) -> None:
        """Correct the curve by a real pass."""
        # The surprise is capped, since one slow pass is usually the fault of another process. It is applied as a ratio,
        # so that noise cancels out and does not bend the table.
        surprise = min(max(seconds / self.seconds(rows, context, pairs), 0.8), 1.25)
        self._load *= surprise**0.25
        if rows <= _TABLE_ROWS:
            near = rows // 16
            self._learned[rows - near : rows + near + 1] *= surprise**0.1
            self._table = _monotonic(self._learned)


def measure_costs(
    executor: Executor[Model], weight_bytes: int, clock: Clock, state_width: int | None = None
) -> CostCurve:
    """Time the model's passes. The passes write to page 0, so call this before the pool is in use."""
    model = executor.model
    sparse = model.active_share < 1
    rng = random.Random(0)

    def time_pass(rows: int, context: int = 0, alike: bool = not sparse) -> float:
        """Time one pass. Rows that are `alike` all choose the same experts."""
        tokens = [0] * rows if alike else rng.choices(range(min(model.vocab_size, _COMMON_TOKENS)), k=rows)
        span = executor.store.probe_span(context, tokens)
        states = None
        if state_width is not None:  # a pattern of its own for each token
            states = model.backend.from_numpy(np.cos(np.outer(tokens, np.arange(state_width)), dtype=np.float32))
        started = clock()
        model.logits(executor.forward(Step([span], range(rows), features=states)).hidden)
        return max(clock() - started, 1e-9)

    started = clock()
    time_pass(1)  # warms up
    seconds: dict[int, float] = {}
    for rows in _EXPERT_ROW_COUNTS if sparse else _ROW_COUNTS:
        seconds[rows] = time_pass(rows)
        if rows >= _PROBE_ROWS and seconds[rows] > _PAST_THE_KNEE * min(seconds.values()) / model.active_share:
            break
    if clock() - started < _SECOND_SWEEP_WITHIN:
        seconds = {rows: min(first, time_pass(rows)) for rows, first in seconds.items()}
    without_context = time_pass(_PROBE_ROWS, alike=True) if sparse else seconds[_PROBE_ROWS]
    attention = max(time_pass(_PROBE_ROWS, _PROBE_CONTEXT, alike=True) - without_context, 0.0)
    return CostCurve(
        seconds,
        read=min(seconds.values()) * model.cache_layout.bytes_per_token / (weight_bytes * model.active_share),
        pair=attention / (_PROBE_ROWS * _PROBE_CONTEXT),
    )


def _monotonic(seconds: NDArray[np.float64]) -> NDArray[np.float64]:
    """Lower each entry to the smallest one after it, since noise only adds time and more rows never cost less."""
    return np.minimum.accumulate(seconds[::-1])[::-1]
