"""What each layer keeps for earlier tokens, and the cache groups that equal layers form."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from tercel.backends.base import KV_BYTES
from tercel.backends.recurrent import STATE_BYTES, StateSpec
from tercel.core.errors import InvariantError


@dataclass(frozen=True, slots=True)
class CacheSpec:
    """What one attention layer keeps: full KV, the KV of a sliding window, or latent KV."""

    kv_heads: int
    head_dim: int
    window: int | None = None  # a row sees this many positions, its own included
    latent: bool = False  # the keys serve as their own values

    @property
    def bytes_per_token(self) -> int:
        return (1 if self.latent else 2) * self.kv_heads * self.head_dim * KV_BYTES


LayerCache: TypeAlias = CacheSpec | StateSpec


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """The layers of one model that have equal specs. They share a store, and a table in each lease."""

    spec: LayerCache
    layers: int
    lazy: bool = False  # its model may fall behind the target, so a prefix hit does not need its KV

    @property
    def recurrent(self) -> bool:
        """Whether it keeps a state for each request, in place of KV for each token."""
        return isinstance(self.spec, StateSpec)

    @property
    def window(self) -> int | None:
        """The sliding window behind which pages are released, if any. A lazy group keeps all, to catch up later."""
        return self.spec.window if isinstance(self.spec, CacheSpec) and not self.lazy else None

    @property
    def keeps_every_token(self) -> bool:
        return not (self.recurrent or self.window or self.lazy)

    @property
    def bytes_per_token(self) -> int:
        return self.layers * self.spec.bytes_per_token if isinstance(self.spec, CacheSpec) else 0

    @property
    def bytes_per_state(self) -> int:
        return self.layers * self.spec.values * STATE_BYTES if isinstance(self.spec, StateSpec) else 0

    def bytes_per_page(self, page_size: int) -> int:
        """A recurrent group's page is one state."""
        return self.bytes_per_state or page_size * self.bytes_per_token

    def shard(self, ranks: int) -> "CacheGroup":
        """One rank's share of the KV heads."""
        if isinstance(self.spec, StateSpec):
            return self
        return replace(self, spec=replace(self.spec, kv_heads=self.spec.kv_heads // ranks))


class CachePlace(NamedTuple):
    group: int  # among the groups of its model
    layer: int  # within that group


class CacheLayout:
    """Groups a model's layers. `specs` has an entry for each layer that writes to the cache, in order."""

    def __init__(self, specs: Sequence[LayerCache]) -> None:
        counts = Counter(specs)
        distinct = list(counts)
        self.groups = tuple(CacheGroup(spec, layers) for spec, layers in counts.items())
        if sum(group.recurrent for group in self.groups) > 1:
            raise InvariantError("a model's recurrent layers must all keep states of one shape")
        self.places = [CachePlace(distinct.index(spec), specs[:index].count(spec)) for index, spec in enumerate(specs)]

    @property
    def bytes_per_token(self) -> int:
        """The KV of one token that is inside every window."""
        return sum(group.bytes_per_token for group in self.groups)
