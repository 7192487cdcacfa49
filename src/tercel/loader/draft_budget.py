"""Checks that a draft which Tercel chose by itself fits in memory, and sizes the KV pool beside it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tercel.cache.groups import CacheGroup
from tercel.cache.shape import PoolShape
from tercel.core.config import DEFAULT_MEM_FRACTION, EngineConfig
from tercel.core.errors import LoadError
from tercel.loader.memory import available_memory, gigabytes, size_pool

# If the pool cannot give up room for a draft, the draft may take half of the memory that the default leaves free.
_STRETCHED_FRACTION = (1 + DEFAULT_MEM_FRACTION) / 2


class DraftBudget:
    """Sizes pools from the memory that was free before the target loaded. Raises if the target alone does not fit."""

    def __init__(self, config: EngineConfig, groups: Sequence[CacheGroup], weight_bytes: int) -> None:
        self._config = config
        self._groups = groups
        self._weight_bytes = weight_bytes
        self._available = available_memory()
        self.plain_pool = size_pool(config, groups, self._available, weight_bytes)

    def pool_beside(self, groups: Sequence[CacheGroup], weight_bytes: int) -> PoolShape:
        """The pool that is left beside a draft, as if a flag had named the draft."""
        return self._size(self._config, groups, weight_bytes)

    def pool_with_same_room(self, groups: Sequence[CacheGroup], weight_bytes: int) -> PoolShape:
        """Size a pool beside a draft that holds any request which `plain_pool` holds. Raises if there is none.

        The draft's weights come out of the pool's share of the memory, so that replicas stay within their own shares.
        """
        config = self._config
        assert config.context_length
        room = min(config.context_length, self.plain_pool.tokens)
        fractions = [config.mem_fraction_static]
        if config.mem_fraction_static == DEFAULT_MEM_FRACTION:
            fractions.append(_STRETCHED_FRACTION)
        for fraction in fractions:
            share = fraction * (self._available - self._weight_bytes)
            with suppress(LoadError):
                flags = replace(config, mem_fraction_static=fraction)
                pool = self._size(flags, groups, math.ceil(weight_bytes / fraction))
                if pool.tokens >= room and pool.bytes + weight_bytes <= share:
                    return pool
        flag = "--max-total-tokens" if config.max_total_tokens else "--context-length"
        raise LoadError(
            f"its {gigabytes(weight_bytes)} leave too little memory for a request of {room} tokens; "
            f"a lower {flag} may make room"
        )

    def _size(self, config: EngineConfig, groups: Sequence[CacheGroup], weight_bytes: int) -> PoolShape:
        return size_pool(config, (*self._groups, *groups), self._available, self._weight_bytes + weight_bytes)
