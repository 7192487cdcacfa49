"""The upper bounds of a draft, and the buffers that are sized from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercel.core.config import EngineConfig
from tercel.core.errors import InvariantError, LoadError
from tercel.core.step import MAX_TREE_NODES

# (passes, width, rows). The planner stays far below its bounds unless they pay, so they can be generous.
_ADAPTIVE_DEFAULTS = (12, 5, 48)
_FIXED_DEFAULTS = (5, 4, 8)


@dataclass(frozen=True, slots=True)
class DraftShape:
    requests: int
    passes: int
    width: int  # children per node, and nodes expanded per request in one pass
    nodes: int  # verified per request, besides the root
    depth: int

    @classmethod
    def from_config(cls, config: EngineConfig) -> "DraftShape":
        passes, width, rows = _ADAPTIVE_DEFAULTS if config.speculative_adaptive else _FIXED_DEFAULTS
        passes = config.speculative_num_steps or passes
        width = config.speculative_eagle_topk or width
        rows = config.speculative_num_draft_tokens or rows
        expanded = width * (passes - 1) if config.speculative_draft_model_path else 0
        if expanded > MAX_TREE_NODES and not config.speculative_adaptive:
            raise LoadError(
                f"--speculative-eagle-topk x (--speculative-num-steps - 1) is {expanded}; the limit is {MAX_TREE_NODES}"
            )
        return cls(config.max_running_requests, passes, width, rows - 1, config.speculative_num_steps or rows - 1)

    @property
    def scratch_slots(self) -> int:
        """KV slots for the nodes that a draft model expands."""
        return min(self.width * self.passes, MAX_TREE_NODES)


def buffer_capacity(shape: DraftShape) -> tuple[int, int]:
    """Requests, and entries for each. Every draft buffer gets its size here."""
    return shape.requests, shape.width * shape.passes


def check_capacity(name: str, held: Sequence[int], requests: int, entries: int) -> None:
    if requests > held[0] or entries > held[1]:
        raise InvariantError(
            f"the draft buffer '{name}' needs {requests} x {entries} entries, but its capacity is {held[0]} x {held[1]}"
        )


class DraftBuffer:
    """One entry for each node that a round may expand, allocated once."""

    def __init__(self, name: str, shape: DraftShape, dtype: type, entry: tuple[int, ...] = ()) -> None:
        self.name = name
        self._array: NDArray[Any] = np.empty((*buffer_capacity(shape), *entry), dtype)
        # The worst round, before any can happen: every request expands its full width in every pass.
        self._check(shape.requests, entries=shape.passes * shape.width)

    def fill(self, request: int, start: int, values: Any) -> None:
        self._check(request + 1, start + len(values))
        self._array[request, start : start + len(values)] = values

    def __getitem__(self, request: int) -> NDArray[Any]:
        entries: NDArray[Any] = self._array[request]
        return entries

    def _check(self, requests: int, entries: int) -> None:
        check_capacity(self.name, self._array.shape, requests, entries)
