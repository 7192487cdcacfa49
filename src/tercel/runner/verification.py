"""Verifies trees: samples as plain decoding would, and goes on while the token is a verified child."""

from collections.abc import Sequence

from tercel.backends.base import Backend, Draw, Floats
from tercel.core.errors import RequestError
from tercel.core.output import SpeculationStats
from tercel.drafting.tree import DraftTree
from tercel.runner.output_processor import OutputProcessor


class PathWalk:
    """One request's way down its tree. `rows` are those of its root and its verified nodes, in the pass's logits."""

    def __init__(self, processor: OutputProcessor, tree: DraftTree | None, rows: range) -> None:
        self.processor = processor
        self.accepted: list[int] = []  # the accepted nodes, as indices into `tree.verified`
        self._tree = tree
        self._rows = rows
        self._node = 0
        self._row = rows[0]

    def next_draw(self, logits: Floats) -> Draw:
        return self.processor.sampler.prepare(logits, self._row, len(self.processor.seq.tokens))

    def advance(self, logits: Floats, token: int, totals: SpeculationStats) -> bool:
        """Take the token that was drawn. Returns whether the walk goes on."""
        processor = self.processor
        tree = self._tree
        processor.accept(token, processor.sampler.accept(logits[self._row], token), bool(self.accepted))
        if tree and not processor.finish:
            child = tree.children[self._node].get(token)
            if child is not None and child in tree.verified and processor.sampler.ready():
                self.accepted.append(tree.verified.index(child))
                self._node = child
                self._row = self._rows[1 + self.accepted[-1]]
                return True
        processor.end_path(len(self._rows) - 1, len(self.accepted), totals)
        return False


def walk_paths(backend: Backend, logits: Floats, walks: Sequence[PathWalk], totals: SpeculationStats) -> None:
    """Take all walks down one level at a time, so that the backend samples a level's rows on all of its threads."""
    while walks:
        draws = {}
        for walk in walks:
            try:
                draws[walk] = walk.next_draw(logits)
            except RequestError as error:
                walk.processor.fail(error)
        going_on = []
        for walk, token in zip(draws, backend.sample(logits, list(draws.values())), strict=True):
            try:
                if walk.advance(logits, token, totals):
                    going_on.append(walk)
            except RequestError as error:
                walk.processor.fail(error)
        walks = going_on
