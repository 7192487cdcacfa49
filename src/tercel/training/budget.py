"""What fits in --max-memory-gb and --max-disk-gb."""

import math
import shutil
from pathlib import Path
from typing import NamedTuple

from tercel.core.errors import TercelError
from tercel.loader.memory import available_memory
from tercel.models.config import ModelConfig
from tercel.training.batches import ROWS
from tercel.training.init import head_shape
from tercel.training.recipes import Recipe
from tercel.training.settings import TrainingSettings

_MOST_CONVERSATIONS = 64  # running at once; a larger batch is no faster on a CPU
_TYPICAL_TOKENS = 768  # a generous mean for a conversation
_STATES_PER_CONVERSATION = 3  # of a hybrid: the live one, and two snapshots
_GB = 1e9


class Budget(NamedTuple):
    conversations: int
    pool_tokens: int
    corpus_bytes: int
    memory_bytes: int  # the most that either phase takes
    states: int | None  # in the pool, if the target has recurrent layers


def plan_budget(settings: TrainingSettings, target: ModelConfig, recipe: Recipe, generation_seconds: float) -> Budget:
    """Size the KV pool and the corpus. The engine and the student take turns, so each may use all of the memory."""
    hidden = target.hidden_size
    head = head_shape(target, recipe)
    attention = (head.heads + 2 * head.kv_heads) * head.head_dim
    parameters = hidden * (3 * attention + 3 * head.mlp_size + (len(head.taps) + 1) * hidden)
    feature_bytes = 2 * (len(head.taps) + 1) * hidden
    layout = target.cache_layout
    state_bytes = _STATES_PER_CONVERSATION * sum(group.bytes_per_state for group in layout.groups)
    token_bytes = layout.bytes_per_token + feature_bytes + math.ceil(state_bytes / _TYPICAL_TOKENS)
    # Parameters with the optimizer's copies, the target's embedding and LM head, and four draft steps' activations.
    student_bytes = 32 * parameters + 10 * target.vocab_size * hidden + 4 * 4 * ROWS * (32 * hidden + 4 * ROWS)
    memory = int(settings.max_memory_gb * _GB) if settings.max_memory_gb else available_memory() // 2
    needed = max(student_bytes, 2 * ROWS * token_bytes)
    if memory < needed:
        raise TercelError(f"this model needs --max-memory-gb {needed / _GB + 0.05:.1f} or more")
    # Disk for the optimizer's state, which is there twice while it is replaced, and for the finished head.
    reserved = 18 * parameters + 2 * min(settings.draft_vocab_size, target.vocab_size) * hidden
    corpus_bytes = int(settings.max_disk_gb * _GB) - reserved
    least = 4 * ROWS * feature_bytes
    if corpus_bytes < least:
        raise TercelError(f"this model needs --max-disk-gb {(reserved + least) / _GB + 0.005:.2f} or more")
    pool_tokens = min(int(0.8 * memory) // token_bytes, _MOST_CONVERSATIONS * _TYPICAL_TOKENS)
    # A conversation that is cut off is worth less, so few run at once if time or disk is short.
    running_tokens = min(pool_tokens, corpus_bytes // feature_bytes // 2, int(generation_seconds * _TYPICAL_TOKENS))
    memory = max(needed, int(pool_tokens * token_bytes / 0.8))
    conversations = max(running_tokens // _TYPICAL_TOKENS, 2)
    states = _STATES_PER_CONVERSATION * conversations if state_bytes else None
    return Budget(conversations, pool_tokens, corpus_bytes, memory, states)


def usable_disk(folder: Path, wanted: int, used: int) -> int:
    """The bytes that the corpus may take, if a tenth of the free space is left to others."""
    return min(wanted, used + int(0.9 * shutil.disk_usage(folder).free))
