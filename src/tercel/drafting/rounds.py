"""One step's drafting: which draft passes run, and which nodes are verified."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tercel.drafting.costs import CostCurve
from tercel.drafting.ledger import Ledger
from tercel.drafting.lengths import AnswerLengths
from tercel.drafting.shape import DraftShape
from tercel.drafting.tree import DraftTree

LEAST_PROBABILITY = 0.015  # a node with a lower path probability never gets a row
PROBE_SHARE = 0.01  # of decoding time, spent on checking whether more drafting would pay again
_TOKENS_PER_ROUND = 3  # assumed in spreading a backlog's cost over the rest of an answer
SHORT_BACKLOG = 16  # tokens; a backlog up to this long is read in the draft pass itself
_TYPICAL_BACKLOG = 256  # tokens; a backlog is priced at the cost per token of a pass this large

RankedNode: TypeAlias = tuple[float, DraftTree, int]  # a node's path probability, its tree and its number


class Expansion(NamedTuple):
    """A node that a draft model offers to grow the tree from."""

    tree: DraftTree
    node: int
    backlog: int = 0  # tokens that the draft model must read first


class Quote(Protocol):
    """A drafter's forecast of what its next pass would cost and gain. The planner knows nothing else of that pass.

    A *probe* is a pass that is not expected to pay, and is run to find out whether an idle drafter would pay again.
    """

    idle_seconds: float  # decoding time since the last `wake`, less the part that has paid for probes

    def gain(self, path_probability: float, row_price: float) -> float:
        """The tokens expected from expanding such a node, less `row_price` for each row that the new nodes take."""

    def pass_seconds(self, count: int, context: int, context_per_row: float) -> NDArray[np.float64]:
        """What a pass with 1, 2, ... `count` expansions costs, when its requests have `context` tokens in all."""

    def reading_seconds(self, tokens: int) -> float:
        """What it costs to read this many tokens of one request."""

    def wake(self) -> None:
        """Reset the idle time, because a pass that is not a probe is about to run."""

    def doubt(self) -> None:
        """Give less weight to earlier passes, so that the probe that is about to run can change the forecast."""


class DraftRound:
    """One step's drafting. This base class ignores costs: it runs every pass, and fills the trees to `shape`."""

    plain_seconds = 0.0  # what the step would take with no drafts
    backlog_seconds = math.inf  # the most that a draft model may spend on catching up in this step

    def __init__(self, trees: Sequence[DraftTree], shape: DraftShape, least_probability: float = 0.0) -> None:
        self.trees = trees
        self.shape = shape
        self.least_probability = least_probability  # a node with a lower path probability cannot get a row

    def choose(self, offers: list[Expansion], quote: Quote) -> list[Expansion]:
        """Return the offers that the next draft pass takes. A parent is offered, and chosen, before its child."""
        quote.wake()
        return offers

    def charge_reading(self, seconds: float) -> None:
        """Book the time of a separate pass in which a draft model read some of a long backlog."""

    def select(self) -> None:
        """Set the nodes that each tree verifies."""
        for tree in self.trees:
            tree.verified = sorted(self._best(tree))

    def _best(self, tree: DraftTree) -> list[int]:
        return tree.best(min(self.shape.nodes, tree.draft_slots))


class PricedRound(DraftRound):
    """A round that runs only the passes, and verifies only the rows, that should gain more tokens than they cost.

    Prices are in tokens, at `rate` tokens per second. The step has `rows` rows without any drafts, and may get
    `most_extra` more.
    """

    def __init__(
        self,
        trees: Sequence[DraftTree],
        shape: DraftShape,
        *,
        rate: float,
        costs: CostCurve,
        rows: int,
        most_extra: int,
        ledger: Ledger,
        lengths: AnswerLengths,
    ) -> None:
        self._ledger = ledger
        self._lengths = lengths
        self._rate = rate
        self._context = sum([tree.seq.computed for tree in trees]) / len(trees)
        count = min(shape.nodes * len(trees), most_extra)
        self._prices = rate * costs.extra_seconds(rows, count, self._context)  # of 0, 1, 2... more rows
        super().__init__(trees, shape, max(float(self._new_row_prices(0, 1)[0]), LEAST_PROBABILITY))
        self.plain_seconds = costs.seconds(rows)
        self._model_seconds = 0.0  # as quoted, since one stall of the machine would empty the ledger
        self._without_model: list[RankedNode] | None = None  # the selection before the draft model's first pass
        self.ran_model = False  # whether a draft model has made a pass, or read some of a backlog
        self.saved_seconds = 0.0  # what the selected rows are expected to save

    def choose(self, offers: list[Expansion], quote: Quote) -> list[Expansion]:
        if not self._ledger.may_draft(self._model_seconds):
            return []
        too_far_behind = {
            offer.tree
            for offer in offers
            if offer.backlog > SHORT_BACKLOG and not self._ledger.may_read(quote.reading_seconds(offer.backlog))
        }
        offers = [offer for offer in offers if offer.tree not in too_far_behind]
        selection = self._selection()
        chosen = self._profitable(offers, quote, selection) or self._probe(offers, quote)
        if chosen:
            if self._without_model is None:
                self._without_model = selection
            self._charge(chosen, quote)
        return chosen

    def charge_reading(self, seconds: float) -> None:
        self.ran_model = True
        self._ledger.read(seconds)

    def select(self) -> None:
        selection = self._selection()
        tokens = sum([probability for probability, _, _ in selection])
        self.saved_seconds = (tokens - float(self._prices[len(selection)])) / self._rate
        for _, tree, node in selection:
            tree.verified.append(node)
        for tree in self.trees:
            tree.verified.sort()

    def saved_by_model(self) -> float:
        """The seconds that the draft model turned out to save, less its passes and the rows that it added."""
        if self._without_model is None:
            return 0.0
        others = {(tree, node) for _, tree, node in self._without_model}
        tokens = 0
        for tree in self.trees:
            tokens += sum((node in tree.verified) - ((tree, node) in others) for node in tree.came_true)
        rows = sum(len(tree.verified) for tree in self.trees)
        price = float(self._prices[rows] - self._prices[len(others)])
        return (tokens - price) / self._rate - self._model_seconds

    def _charge(self, chosen: list[Expansion], quote: Quote) -> None:
        """Note what a pass will cost."""
        self.ran_model = True
        rows = len(chosen) + sum(offer.backlog for offer in chosen if offer.backlog <= SHORT_BACKLOG)
        self._model_seconds += float(self._pass_seconds(chosen, rows, quote)[-1])

    def _pass_seconds(self, offers: list[Expansion], rows: int, quote: Quote) -> NDArray[np.float64]:
        """What a pass for these offers' requests costs with 1, 2, ... `rows` rows."""
        context = int(self._context * len({offer.tree for offer in offers}))
        return quote.pass_seconds(rows, context, self._context)

    def _profitable(self, offers: list[Expansion], quote: Quote, selection: list[RankedNode]) -> list[Expansion]:
        """The likeliest offers, as many as make the pass most profitable; none, if no pass makes a profit."""
        offers = sorted(offers, key=lambda offer: offer.tree.path_probabilities[offer.node], reverse=True)
        worthy = []
        gains = []
        too_far_behind: set[DraftTree] = set()
        for offer, row_price in zip(offers, self._row_prices(selection, len(offers)).tolist(), strict=True):
            gain = quote.gain(offer.tree.uncovered(offer.node), row_price)
            if offer.backlog:
                first_gain = quote.gain(1.0, row_price)
                debt = self._backlog_debt(offer, quote, first_gain)
                if debt > first_gain:
                    too_far_behind.add(offer.tree)
                gain -= debt
            if offer.tree not in too_far_behind:
                worthy.append(offer)
                gains.append(gain)
        if not worthy:
            return []
        profits = np.cumsum(gains) - self._rate * self._pass_seconds(worthy, len(worthy), quote)
        if profits.max() > 0:
            quote.wake()
            return worthy[: int(profits.argmax()) + 1]
        return []

    def _backlog_debt(self, offer: Expansion, quote: Quote, first_gain: float) -> float:
        """This expansion's share of the price of reading the backlog, which is spread over the remaining answer."""
        token_price = self._rate * quote.reading_seconds(_TYPICAL_BACKLOG) / _TYPICAL_BACKLOG
        rounds = max(self._lengths.expected_remaining(offer.tree.seq) / _TOKENS_PER_ROUND, 1)
        share_of_round = max(1 - first_gain, 1 / _TOKENS_PER_ROUND)  # a good draft has more expansions in a round
        return offer.backlog * token_price / rounds * share_of_round

    def _probe(self, offers: list[Expansion], quote: Quote) -> list[Expansion]:
        """The cheapest root, if the drafter has been idle for long enough to be tried again."""
        roots = [offer for offer in offers if offer.node == 0]
        if not roots:
            return []
        cheapest = min(roots, key=lambda offer: offer.backlog)
        price = quote.reading_seconds(cheapest.backlog + 1) / PROBE_SHARE
        if price > quote.idle_seconds:
            return []
        # Any idle time that is left pays for probes in the next steps, which are cheap because the backlog is gone.
        quote.idle_seconds -= price
        quote.doubt()
        return [cheapest]

    def _selection(self) -> list[RankedNode]:
        """The nodes of all trees that it is most profitable to verify, best first."""
        nodes = [(tree.path_probabilities[node], tree, node) for tree in self.trees for node in self._best(tree)]
        nodes.sort(key=itemgetter(0), reverse=True)
        probabilities = [entry[0] for entry in nodes[: len(self._prices) - 1] if entry[0] >= LEAST_PROBABILITY]
        return nodes[: self._affordable(probabilities)]

    def _affordable(self, probabilities: list[float]) -> int:
        """How many of these nodes to verify for the most profit."""
        if not probabilities:
            return 0
        return int((np.cumsum([0.0, *probabilities]) - self._prices[: len(probabilities) + 1]).argmax())

    def _row_prices(self, selection: list[RankedNode], count: int) -> NDArray[np.float64]:
        """The price of a row for each of `count` new nodes: that of adding a row, or of displacing the weakest node."""
        prices = self._new_row_prices(len(selection), count)
        weakest = [probability for probability, _, _ in selection[::-1][:count]]
        prices[: len(weakest)] = np.minimum(prices[: len(weakest)], weakest)
        return np.maximum(prices, LEAST_PROBABILITY)

    def _new_row_prices(self, taken: int, count: int) -> NDArray[np.float64]:
        """The lowest price per row at which at least 1, 2... `count` rows can be added to `taken` rows."""
        added = self._prices[taken + 1 :] - self._prices[taken]
        if not len(added):
            return np.ones(count)
        per_row = added / np.arange(1, len(added) + 1)
        lowest = np.minimum.accumulate(per_row[::-1])[::-1]
        return lowest.take(np.arange(count), mode="clip")
