"""How large a head is, and how much work one training step does."""

import sys
from typing import NamedTuple

from tercel.training.batches import ROWS
from tercel.training.settings import TrainingSettings

_WIDEST_CHEAP_HEAD = 1024
_AMPLE_THREAD_MINUTES = 2000  # enough for about a thousand full steps at a width of 2,048


class Recipe(NamedTuple):
    most_mlp_size: int
    most_kv_heads: int
    chains: tuple[int, ...]  # how many chains are continued at each draft step: the likeliest, as in a draft tree
    matrix_rate: float
    momentum: float
    # Muon orthogonalises blocks of rows, and its work grows with their height. The larger of these two limits that.
    block_rows: int
    block_share: float  # of a matrix's inputs


FULL = Recipe(
    most_mlp_size=sys.maxsize,
    most_kv_heads=sys.maxsize,
    chains=(ROWS, ROWS // 2, ROWS // 4, ROWS // 8),
    matrix_rate=0.02,
    momentum=0.9,
    block_rows=384,
    block_share=0.25,
)
LEAN = Recipe(
    most_mlp_size=1024,
    most_kv_heads=4,
    chains=(ROWS, ROWS // 4, ROWS // 8, ROWS // 16),
    matrix_rate=0.01,
    momentum=0.8,
    block_rows=64,
    block_share=0.0,
)


def suitable_recipes(hidden_size: int, settings: TrainingSettings, threads: int) -> list[Recipe]:
    """The recipes for a target of this width, best first. A short run gains more from steps than from a larger head."""
    if hidden_size <= _WIDEST_CHEAP_HEAD:
        return [FULL]
    is_short = settings.device == "cpu" and settings.minutes * threads < _AMPLE_THREAD_MINUTES
    return [LEAN, FULL] if is_short else [FULL, LEAN]
