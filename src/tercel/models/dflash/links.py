"""Links: the small heads that make a row's scores depend on the token that was drafted before it."""

from tercel.backends.base import Array, IndexList, Ints, Tensor
from tercel.layers.weights import Weights
from tercel.models.dflash.config import DFlashConfig, MarkovConfig, SelectorConfig


class MarkovHead:
    """DSpark's link: a low-rank bias on every logit."""

    def __init__(self, weights: Weights, config: DFlashConfig, markov: MarkovConfig, columns: Ints | None) -> None:
        """Load the head. `columns` cuts the draft's vocabulary down to those columns."""
        rank = markov.rank
        self.backend = weights.backend
        self.embedding = weights.matrix({"markov_head.markov_w1": config.vocab_size}, rank)
        self.head = weights.matrix({"markov_head.markov_w2": config.draft_vocab_size}, rank, rows=columns)
        self.gate = None
        if markov.gated:
            self.gate = weights.matrix({"markov_head.gate_proj": rank}, config.hidden_size + rank, bias=True)

    def bias(self, hidden: Tensor, previous: IndexList) -> Tensor:
        ops = self.backend
        x = ops.embed(self.embedding, previous)
        if self.gate is not None:
            x = ops.sigmoid_gate(x, ops.linear(ops.concat([hidden, x], 1), self.gate))
        return ops.linear(x, self.head)


class CandidateSelector:
    """DFlash 2's link: a bias on each of a row's `top_k` best tokens. No other token is drafted."""

    def __init__(self, weights: Weights, config: DFlashConfig, selector: SelectorConfig) -> None:
        rank = selector.rank
        self.backend = weights.backend
        self.top_k = selector.top_k
        self.projection = weights.matrix({"candidate_selector.hidden_projection": rank}, config.hidden_size)
        self.predecessors = weights.matrix({"candidate_selector.predecessor_codebook": config.vocab_size}, rank)
        self.successors = weights.matrix({"candidate_selector.successor_codebook": config.vocab_size}, rank)

    def bias(self, hidden: Tensor, previous: IndexList, candidates: IndexList) -> Array:
        """Return the biases as [row, previous token, candidate].

        `previous` and `candidates` are flat, and each has the same number of entries for every row of `hidden`.
        """
        ops = self.backend
        projected = ops.as_array(ops.linear(hidden, self.projection))
        rows, rank = projected.shape
        predecessors = ops.as_array(ops.embed(self.predecessors, previous)).reshape(rows, -1, 1, rank)
        successors = ops.as_array(ops.embed(self.successors, candidates)).reshape(rows, 1, -1, rank)
        context = predecessors * projected[:, None, None]
        return (context * successors).sum(-1)  # not `@`, whose BLAS would start threads of its own
