"""Turns a draft model's scores into candidates for the children of tree nodes."""

from collections.abc import Sequence
from typing import TypeAlias

from tercel.backends.base import Backend, Floats, Ints
from tercel.drafting.algorithms.base import SHARPNESS
from tercel.sampling.noise import noise_key
from tercel.scheduling.sequence import SequenceState

Opinion: TypeAlias = dict[int, float]  # a drafter's best tokens after a node, each with its claimed probability


def rank_children(
    backend: Backend, scores: Floats, parents: Sequence[tuple[SequenceState, int]], count: int, token_ids: Ints | None
) -> list[Opinion]:
    """Return the best `count` tokens of each row of `scores`. `parents` has the sequence and depth of each row's node.

    Tokens are ranked under the noise that the target will sample with, which keeps acceptance high at any temperature.
    """
    temperatures = []
    keys = []
    for seq, depth in parents:
        temperatures.append(seq.request.sampling.temperature)
        keys.append(noise_key(seq.seed, seq.request.choice, len(seq.tokens) + depth))
    tokens, claims = backend.rank_drafts(scores, min(count, scores.shape[1]), temperatures, keys, SHARPNESS, token_ids)
    return [
        {token: claim for token, claim in zip(*ranked, strict=True) if claim >= 0}  # drops NaN
        for ranked in zip(tokens, claims, strict=True)
    ]
