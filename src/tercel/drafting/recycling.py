"""Lookup with token recycling: it also drafts from what the target expected in rows that it has already computed."""

import hashlib
import itertools
from collections.abc import Sequence
from secrets import token_bytes

from tercel.backends.base import Backend, Tensor
from tercel.drafting.base import Drafter, Outcome
from tercel.drafting.rounds import DraftRound
from tercel.drafting.text_indexes import TextIndexes
from tercel.drafting.tree import DraftTree
from tercel.loader.memory import RECYCLING_BYTES
from tercel.scheduling.sequence import SequenceState

_SLACK = 0.7  # calibration may raise a claim, so nodes a little below `least_probability` are offered too


class RecyclingDrafter(Drafter):
    """Grows each tree from the request's own texts and from earlier rows. With `sharing`, other requests' rows too."""

    def __init__(self, backend: Backend, sharing: bool) -> None:
        # Imported here, so that scripts/check-gpu runs from sources that were never built.
        from tercel.backends._native import Recycler

        self._backend = backend
        self._sharing = sharing
        self._recycler = Recycler(RECYCLING_BYTES)
        self._recycler.clear()  # touches its pages now, or the planner would take the first rounds for slow ones
        self._indexes = TextIndexes(self._recycler.CONTEXT)
        self._secret = token_bytes(16)
        self._scopes: dict[SequenceState, tuple[int, int]] = {}
        self._serials = itertools.count()
        self._unread: dict[SequenceState, Outcome] = {}

    def observe(self, outcomes: Sequence[Outcome], features: Tensor | None) -> None:
        # Learning waits for the next round, so that the planner counts its time, and skips it when it skips lookup.
        self._unread = {outcome.seq: outcome for outcome in outcomes}

    def propose(self, round_: DraftRound) -> None:
        self._indexes.update([tree.seq for tree in round_.trees])
        for tree in round_.trees:
            if outcome := self._unread.pop(tree.seq, None):
                self._learn(outcome)
            self._grow(round_, tree)
        self._unread.clear()  # any one outcome would keep the whole pass's logits in memory during the next pass

    def flush_cache(self) -> None:
        self._recycler.clear()

    def release(self, seq: SequenceState) -> None:
        self._indexes.release(seq)
        self._scopes.pop(seq, None)
        self._unread.pop(seq, None)

    def _learn(self, outcome: Outcome) -> None:
        logits = outcome.logits
        if logits is None or not len(logits):
            return
        rows = len(logits)
        best, probabilities = self._backend.rank_drafts(logits, self._recycler.FOLLOWERS, [0.0] * rows, [0] * rows, 1.0)
        tree = outcome.tree
        tokens = [tree.tokens[node] for node in tree.verified] if tree else []
        parents = tree.verified_parents() if tree else []
        last = tree.verified.index(outcome.path[-1]) if tree and outcome.path else -1
        length = outcome.start + len(outcome.rows) - len(outcome.path)
        self._recycler.learn(*self._text(outcome.seq, length), tokens, parents, last, best, probabilities)

    def _grow(self, round_: DraftRound, tree: DraftTree) -> None:
        seq = tree.seq
        text = self._text(seq, len(seq.tokens))
        shape = round_.shape
        least = _SLACK * round_.least_probability
        drafts = self._recycler.draft(*text, self._indexes.of(seq), shape.nodes, tree.max_depth, shape.width, least)
        source = ("recycling", seq.request.sampling.temperature == 0)
        nodes: list[int] = []
        for parent, token, opinion in drafts:
            nodes.append(tree.children[nodes[parent]][token] if nodes else 0)
            if opinion:
                tree.grow(nodes[-1], opinion, source)

    def _text(self, seq: SequenceState, length: int) -> tuple[int, int, list[int]]:
        """The recycler's view of the first `length` tokens: the shared scope, the request's own, and the last few."""
        if seq not in self._scopes:
            own = self._scope(b"request", str(next(self._serials)))
            self._scopes[seq] = (self._scope(b"salt", seq.request.cache_salt) if self._sharing else own, own)
        return *self._scopes[seq], seq.tokens[max(length - self._recycler.CONTEXT, 0) : length]

    def _scope(self, kind: bytes, name: str) -> int:
        """Hash a name to the key of its rows. The hash is keyed, so no client can choose a salt that collides."""
        digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8, key=self._secret, person=kind)
        return int.from_bytes(digest.digest())
