"""What each layer keeps for earlier tokens, and the cache groups that equal layers form."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tercel.backends.base import KV_BYTES


@dataclass(frozen=True, slots=True)
class CacheSpec:
    """What one layer keeps: full KV, the KV of a sliding window, or latent KV."""

    kv_heads: int
    head_dim: int
    window: int | None = None  # a row sees this many positions, its own included
    latent: bool = False  # the keys serve as their own values

    @property
    def bytes_per_token(self) -> int:
        return (1 if self.latent else 2) * self.kv_heads * self.head_dim * KV_BYTES


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """The layers of one model that have equal specs. They share a store, and a page table in each lease."""

    spec: CacheSpec
    layers: int
    lazy: bool = False  # its model may fall behind the target, so a prefix hit does not need its KV

    @property
    def window(self) -> int | None:
        """How many tokens back the group keeps pages. A lazy group keeps all, for its model to catch up on."""
        return None if self.lazy else self.spec.window

    @property
    def bytes_per_token(self) -> int:
        return self.layers * self.spec.bytes_per_token

    def shard(self, ranks: int) -> "CacheGroup":
        """One rank's share of the KV heads."""
        return replace(self, spec=replace(self.spec, kv_heads=self.spec.kv_heads // ranks))


class CachePlace(NamedTuple):
    group: int  # among the groups of its model
    layer: int  # within that group


class CacheLayout:
    """Groups a model's layers. `specs` has an entry for each layer that writes to the cache, in order."""

    def __init__(self, specs: Sequence[CacheSpec]) -> None:
        counts = Counter(specs)
        distinct = list(counts)
        self.groups = tuple(CacheGroup(spec, layers) for spec, layers in counts.items())
        self.places = [CachePlace(distinct.index(spec), specs[:index].count(spec)) for index, spec in enumerate(specs)]

    @property
    def bytes_per_token(self) -> int:
        """The KV of one token that is inside every window."""
        return sum(group.bytes_per_token for group in self.groups)
