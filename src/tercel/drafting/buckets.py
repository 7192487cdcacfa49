"""Planning for a device that runs captured graphs: a step has one of a few shapes, each with a cost of its own."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from tercel.core.algorithms import Algorithm
from tercel.core.step import MAX_TREE_NODES
from tercel.drafting.costs import CostCurve
from tercel.drafting.rounds import PROBE_SHARE
from tercel.drafting.shape import DraftShape

_TREE_ROWS = (2, 4, 8, 16, 32)
_MOST_ROWS = 512  # in a pass with trees; beyond this, a row costs as much as it would in a plain step
_MEMORY = 60  # rounds of one request
_STALE_MEMORY = 4  # an estimate that gets no new data fades until it weighs as much as this many rounds


class TreeSize(NamedTuple):
    rows: int = 1  # per request, the root included
    depth: int = 0  # the most nodes that a round can accept
    passes: int = 0  # of the draft model; for a block drafter, the levels that it grows from its one pass
    width: int = 0
    scratch_slots: int = 0  # for the draft model's own KV

    @property
    def draft_slots(self) -> int:
        """The slots after the root that a request must have leased."""
        return max(self.rows - 1, self.scratch_slots)


class Bucket(NamedTuple):
    requests: int  # a step is padded to this many
    size: TreeSize

    @property
    def rows(self) -> int:
        return self.requests * self.size.rows


class Demand(NamedTuple):
    """The requests of a round."""

    requests: int
    context: int  # the tokens of all of them
    draft_slots: int  # the most that any of them has leased
    drafting: int  # how many of them could get a tree from the draft model
    host_trees: Sequence[Sequence[float]] = ()  # the path probabilities of the host's drafts, best first in each tree


class Backlog(NamedTuple):
    """The requests that a lazy draft could serve only after reading their text."""

    requests: int
    seconds: float  # to read it
    tokens_left: float  # the tokens that each will probably still write, on average


def list_buckets(shape: DraftShape, algorithm: Algorithm, adaptive: bool, block_slots: int = 0) -> list[Bucket]:
    """The shapes to capture, largest first. Without `adaptive` there is one size of tree, besides no tree.

    `block_slots` are the draft slots of a block drafter's pass.
    """
    sizes = {TreeSize()}
    if algorithm.speculates:
        most_rows = shape.nodes + 1
        row_counts = {min(rows, most_rows) for rows in _TREE_ROWS} if adaptive else {most_rows}
        for rows in row_counts:
            if algorithm.drafts_blocks:
                sizes.add(_block_size(rows, shape, adaptive, block_slots))
            elif algorithm.has_model:
                sizes.add(_drafted_size(rows, shape, adaptive))
            else:
                sizes.add(TreeSize(rows, depth=rows - 1))
    # Powers of two, and from 24 on the counts halfway between them.
    request_counts = {min(count, shape.requests) for power in range(13) for count in (1 << power, 24 << power)}
    buckets = [Bucket(count, size) for count in request_counts for size in sizes]
    if adaptive:
        buckets = [bucket for bucket in buckets if bucket.size.rows == 1 or bucket.rows <= _MOST_ROWS]
    return sorted(buckets, key=lambda bucket: (bucket.rows, bucket.requests), reverse=True)


def measure_bucket_costs(
    buckets: Iterable[Bucket], time_round: Callable[[Bucket, int], float], context: int
) -> dict[int, CostCurve]:
    """Return a curve over the rows of a tree, for each padded number of requests.

    `time_round` gives a bucket's seconds when each request has so many tokens. What `context` tokens add to the
    smallest bucket and to the largest gives the curve's two context terms.
    """
    curves = {}
    for requests, options in _by_requests(buckets).items():
        seconds = {bucket.size.rows: time_round(bucket, 0) for bucket in options}
        per_token = {
            bucket.size.rows: max(time_round(bucket, context) - seconds[bucket.size.rows], 0.0) / (requests * context)
            for bucket in {options[0], options[-1]}
        }
        most_rows = max(per_token)
        pair = max(per_token[most_rows] - per_token[1], 0.0) / max(most_rows - 1, 1)
        curves[requests] = CostCurve(seconds, read=max(per_token[1] - pair, 0.0), pair=pair)
    return curves


class BucketPlanner:
    """Picks the bucket with the most expected tokens in a second. A padded row costs what a real one does."""

    def __init__(self, buckets: Sequence[Bucket], costs: Mapping[int, CostCurve], adaptive: bool) -> None:
        self._by_requests = _by_requests(buckets)
        self._costs = costs
        self._adaptive = adaptive
        # Decaying sums for each size: the draft model's accepted nodes, and its rounds. They start optimistic.
        self._accepted = {bucket.size: float(bucket.size.depth) for bucket in buckets}
        self._rounds = dict.fromkeys(self._accepted, 1.0)
        self._probe_budget = 0.0  # seconds that may go to finding out whether larger trees pay again

    def choose(self, demand: Demand) -> Bucket:
        """Return the best bucket, or the largest as a probe whenever the probe budget covers its extra cost."""
        options = self._options(demand)
        largest = options[-1]
        if not self._adaptive:
            return largest if demand.drafting or any(demand.host_trees) else options[0]
        best = self._best(demand)
        if demand.drafting and self._probe_seconds(best, demand) <= self._probe_budget:
            self._probe_budget = 0.0
            return largest
        return best

    def should_read(self, demand: Demand, backlog: Backlog) -> bool:
        """Whether a lazy draft should read its backlog: if the answers should repay that, or the probe budget can."""
        if not self._options(demand)[-1].size.passes:
            return False
        if not self._adaptive:
            return True
        after = demand._replace(drafting=demand.drafting + backlog.requests)
        best_after = self._best(after)
        now = self._tokens_per_second(self._best(demand), demand)
        then = self._tokens_per_second(best_after, after)
        saved = backlog.tokens_left * demand.requests * (1 / now - 1 / then)
        if saved > backlog.seconds:
            return True
        return not demand.drafting and backlog.seconds + self._probe_seconds(best_after, after) <= self._probe_budget

    def note_reading(self, seconds: float) -> None:
        self._probe_budget = max(self._probe_budget - seconds, 0.0)

    def plain_seconds(self, bucket: Bucket, context: int) -> float:
        """What a round of the same requests would take with no trees. It includes a head's draft-extend."""
        return self._costs[bucket.requests].seconds(1, context, context)

    def observe(self, bucket: Bucket, context: int, seconds: float, paths: Sequence[Sequence[int]]) -> None:
        """Learn from a round. `paths` has the accepted nodes of each tree that the draft model grew."""
        self._probe_budget += PROBE_SHARE * seconds
        rows = bucket.size.rows
        self._costs[bucket.requests].observe(rows, context, rows * context, seconds)
        kept = (1 - 1 / _MEMORY) ** max(len(paths), 1)
        for size in self._accepted:
            # Nodes are numbered best first, so a smaller tree would have had the first of them.
            if paths and size.rows <= rows:
                accepted = sum(node < size.rows for path in paths for node in path[: size.depth])
                self._accepted[size] = self._accepted[size] * kept + accepted
                self._rounds[size] = self._rounds[size] * kept + len(paths)
            elif self._rounds[size] > _STALE_MEMORY:  # fade an old estimate, so that a rare probe can overturn it
                faded = max(kept, _STALE_MEMORY / self._rounds[size])
                self._accepted[size] *= faded
                self._rounds[size] *= faded
        least = self._accepted[bucket.size] / self._rounds[bucket.size]
        for size in self._accepted:
            if paths and size.rows > rows:  # a larger tree would have done at least as well
                self._accepted[size] = max(self._accepted[size], least * self._rounds[size])

    def _options(self, demand: Demand) -> list[Bucket]:
        padded = next(count for count in self._by_requests if count >= demand.requests)
        return [bucket for bucket in self._by_requests[padded] if bucket.size.draft_slots <= demand.draft_slots]

    def _best(self, demand: Demand) -> Bucket:
        return max(self._options(demand), key=lambda bucket: self._tokens_per_second(bucket, demand))

    def _probe_seconds(self, best: Bucket, demand: Demand) -> float:
        """How much longer a round takes with the largest tree than with the best."""
        return self._seconds(self._options(demand)[-1], demand) - self._seconds(best, demand)

    def _seconds(self, bucket: Bucket, demand: Demand) -> float:
        rows = bucket.size.rows
        return self._costs[bucket.requests].seconds(rows, demand.context, rows * demand.context)

    def _tokens_per_second(self, bucket: Bucket, demand: Demand) -> float:
        size = bucket.size
        from_model = demand.drafting * self._accepted[size] / self._rounds[size]
        from_host = sum(sum(tree[: size.rows - 1]) for tree in demand.host_trees)
        return (demand.requests + from_model + from_host) / self._seconds(bucket, demand)


def _drafted_size(rows: int, shape: DraftShape, adaptive: bool) -> TreeSize:
    """How a draft model that adds one level in each pass grows a tree of this many rows."""
    passes = shape.passes
    width = shape.width
    if adaptive:
        passes = min(passes, rows - 1, rows.bit_length())
        width = min(width, rows // 2, MAX_TREE_NODES // passes)
    return TreeSize(rows, depth=min(passes, rows - 1), passes=passes, width=width, scratch_slots=width * (passes - 1))


def _block_size(rows: int, shape: DraftShape, adaptive: bool, block_slots: int) -> TreeSize:
    """How a block drafter grows a tree of this many rows. Its levels cost no passes, so it takes all that fit."""
    levels = min(shape.passes, rows - 1)
    width = min(shape.width, rows // 2) if adaptive else shape.width
    return TreeSize(rows, depth=levels, passes=levels, width=width, scratch_slots=block_slots)


def _by_requests(buckets: Iterable[Bucket]) -> dict[int, list[Bucket]]:
    """The buckets for each padded number of requests, smallest first."""
    grouped: dict[int, list[Bucket]] = {}
    for bucket in sorted(buckets):
        grouped.setdefault(bucket.requests, []).append(bucket)
    return grouped
