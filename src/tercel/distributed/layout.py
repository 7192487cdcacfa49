"""How the ranks form attention groups, and how things are divided among them."""

from dataclasses import dataclass

from tercel.core.errors import InvariantError


@dataclass(frozen=True, slots=True)
class RankLayout:
    """Ranks form attention groups. Each group serves its own requests, and its first rank leads it."""

    rank: int
    ranks: int
    groups: int

    @property
    def group_size(self) -> int:
        return self.ranks // self.groups

    @property
    def group(self) -> int:
        return self.rank // self.group_size

    @property
    def leads(self) -> bool:
        return self.rank % self.group_size == 0


@dataclass(frozen=True, slots=True)
class RankCounts:
    """One count for each rank of a collective. With wrong counts, an exchange hangs or reads garbage."""

    counts: tuple[int, ...]
    ranks: int

    def __post_init__(self) -> None:
        if len(self.counts) != self.ranks:
            raise InvariantError(
                f"a collective of {self.ranks} ranks needs {self.ranks} counts, not {list(self.counts)}"
            )


def share_of(total: int, index: int, count: int) -> range:
    """Part `index` of `total` things that are cut into `count` nearly equal runs."""
    return range(total * index // count, total * (index + 1) // count)
