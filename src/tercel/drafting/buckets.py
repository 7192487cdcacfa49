"""Planning for a device that runs captured graphs: a step has one of a few shapes, each with a cost of its own."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tercel.core.step import MAX_TREE_NODES
from tercel.drafting.shape import DraftShape

_ROW_COUNTS = (2, 4, 8, 16, 32)
_MOST_ROWS = 512  # in a pass with trees; by then a row costs what it would in a plain step
_PROBE_SHARE = 0.01  # of decoding time, spent on checking whether larger trees would pay again
_MEMORY = 60  # rounds of one request


class TreeSize(NamedTuple):
    rows: int = 1  # per request, the root included
    passes: int = 0  # of the draft model
    width: int = 0

    @property
    def depth(self) -> int:
        return min(self.passes or self.rows, self.rows - 1)

    @property
    def draft_slots(self) -> int:
        """The slots after the root that a request must have leased."""
        return max(self.rows - 1, self.width * (self.passes - 1))


class Bucket(NamedTuple):
    requests: int  # a step is padded to this many
    size: TreeSize

    @property
    def rows(self) -> int:
        return self.requests * self.size.rows


def list_buckets(shape: DraftShape, algorithm: str | None, adaptive: bool) -> list[Bucket]:
    """The largest comes first. Without `adaptive` there is one size of tree, besides none."""
    has_model = algorithm not in ("NONE", "NGRAM")
    most = shape.nodes + 1
    sizes = {TreeSize()}
    for rows in () if algorithm == "NONE" else {min(rows, most) for rows in _ROW_COUNTS} if adaptive else {most}:
        passes = shape.passes
        width = shape.width
        if adaptive:
            passes = min(passes, rows - 1, rows.bit_length())
            width = min(width, rows // 2, MAX_TREE_NODES // passes)
        sizes.add(TreeSize(rows, passes, width) if has_model else TreeSize(rows))
    # Powers of two, and from 24 on the counts halfway between.
    counts = {min(count, shape.requests) for power in range(13) for count in (1 << power, 24 << power)}
    buckets = [Bucket(count, size) for count in counts for size in sizes]
    kept = [bucket for bucket in buckets if not adaptive or bucket.size.rows == 1 or bucket.rows <= _MOST_ROWS]
    return sorted(kept, key=lambda bucket: (bucket.rows, bucket.requests), reverse=True)


class BucketPlanner:
    """Picks the bucket with the most expected tokens in a second. A padded row costs what a real one does."""

    def __init__(self, seconds: Mapping[Bucket, float], adaptive: bool) -> None:
        self.seconds, self._adaptive = dict(seconds), adaptive  # with no context
        self._by_requests: dict[int, list[Bucket]] = {}
        for bucket in sorted(seconds):
            self._by_requests.setdefault(bucket.requests, []).append(bucket)
        # The drafts that the draft model gets accepted in a round: fading sums, from a hopeful start.
        self._accepted = {bucket.size: float(bucket.size.passes) for bucket in seconds}
        self._rounds = dict.fromkeys(self._accepted, 1.0)
        self._context_seconds = 0.0  # what real steps take beyond `seconds`
        self._since_probe = 0.0

    def choose(self, requests: int, draft_slots: int, drafting: int, reaches: Sequence[Sequence[float]]) -> Bucket:
        """The draft model would serve `drafting` requests. `reaches` has the host's candidates, best first."""
        padded = next(count for count in self._by_requests if count >= requests)
        options = [bucket for bucket in self._by_requests[padded] if bucket.size.draft_slots <= draft_slots]
        if not self._adaptive:
            return options[-1 if drafting or any(reaches) else 0]

        def rate(bucket: Bucket) -> float:
            size = bucket.size
            from_host = sum(sum(tree[: size.rows - 1]) for tree in reaches)
            tokens = requests + drafting * self._accepted[size] / self._rounds[size] + from_host
            return tokens / (self.seconds[bucket] + self._context_seconds)

        best = max(options, key=rate)
        largest = options[-1]
        if drafting and self.seconds[largest] - self.seconds[best] <= _PROBE_SHARE * self._since_probe:
            best = largest
            self._since_probe = 0.0
        return best

    def observe(self, bucket: Bucket, seconds: float, paths: Sequence[Sequence[int]]) -> None:
        """`paths` has the draft model's accepted nodes. Nodes are numbered best first, so smaller trees learn too."""
        self._since_probe += seconds
        self._context_seconds += 0.2 * (max(seconds - self.seconds[bucket], 0.0) - self._context_seconds)
        for size in self._accepted:
            if paths and size.rows <= bucket.size.rows:
                kept = (1 - 1 / _MEMORY) ** len(paths)
                accepted = sum(node < size.rows for path in paths for node in path[: size.passes])
                self._accepted[size] = self._accepted[size] * kept + accepted
                self._rounds[size] = self._rounds[size] * kept + len(paths)
            elif paths:  # a larger tree would have done at least as well
                least = self._accepted[bucket.size] / self._rounds[bucket.size]
                self._accepted[size] = max(self._accepted[size], least * self._rounds[size])
