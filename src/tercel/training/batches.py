"""Conversations packed end to end into batches of one size, because each new shape costs PyTorch a new kernel."""

import random
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tercel.training.corpus import GIVEN, Conversation, Corpus

ROWS = 2048
_LONGEST_GAP = 2048
_JOIN_CHANCE = 0.15
_JOINED = 4


class Rows(NamedTuple):
    """Training rows, as columns. Row i reads token i's features and token i + 1, and should predict token i + 2."""

    features: Tensor
    tokens: Tensor
    teacher: Tensor  # the target's final state at token i + 1
    labels: Tensor
    sources: Tensor  # where each label came from: GIVEN, SYNTHETIC or ANSWER
    positions: Tensor
    before: Tensor  # how many rows of its conversation come before this one
    after: Tensor  # and how many come after

    def to(self, device: torch.device) -> "Rows":
        return Rows(*(column.to(device) for column in self))


def training_batches(corpus: Corpus, hidden_size: int, rng: random.Random) -> Iterator[Rows]:
    """Yield batches for ever. The conversations are shuffled again for each pass over the corpus."""

    def shuffled() -> Iterator[Rows]:
        while True:
            for number in rng.sample(corpus.training, len(corpus.training)):
                yield as_rows(corpus.read(number), hidden_size)

    def lengthened(conversations: Iterator[Rows]) -> Iterator[Rows]:
        """Imitate long contexts, which are slow to generate.

        Joined conversations teach the head to ignore many rows, and gaps in the positions teach it to reach far.
        """
        while True:
            rows = _join(islice(conversations, _JOINED if rng.random() < _JOIN_CHANCE else 1))
            index = torch.arange(len(rows.tokens))
            gap = rng.randrange(_LONGEST_GAP) * (index >= rng.randrange(2 * len(index)))
            yield rows._replace(before=index, positions=index + gap)

    return pack(lengthened(shuffled()))


def pack(conversations: Iterable[Rows]) -> Iterator[Rows]:
    """Fill batches with conversations. One that does not fit loses its end, and the last batch is padded."""
    parts = []
    free = ROWS
    for rows in conversations:
        length = min(len(rows.tokens), free)
        rows = Rows(*(column[:length] for column in rows))
        parts.append(rows._replace(after=rows.before.flip(0)))
        free -= length
        if not free:
            yield _join(parts)
            parts = []
            free = ROWS
    if parts:
        yield Rows(*(_pad(column, free) for column in _join(parts)))


def as_rows(conversation: Conversation, hidden_size: int) -> Rows:
    tokens, sources, features = conversation
    index = torch.arange(len(features) - 1)
    taps = features[:-1, :-hidden_size]
    final = features[1:, -hidden_size:]
    return Rows(
        features=taps,
        tokens=tokens[1:-1],
        teacher=final,
        labels=tokens[2:],
        sources=sources[2:],
        positions=index,
        before=index,
        after=index.flip(0),
    )


def _pad(column: Tensor, rows: int) -> Tensor:
    """Append padding rows. Their source is GIVEN, so they do not count in the loss."""
    return pad(column, (0, rows) if column.ndim == 1 else (0, 0, 0, rows), value=GIVEN)


def _join(parts: Iterable[Rows]) -> Rows:
    return Rows(*map(torch.cat, zip(*parts, strict=True)))
