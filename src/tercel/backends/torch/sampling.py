"""Choosing and ranking tokens by sorting whole rows. `Operations` has the contracts."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from tercel.backends.base import Draw, Floats, Ints
from tercel.backends.noise import gumbel_noise


def sample(logits: Floats, draws: Sequence[Draw]) -> list[int]:
    return [_sample_row(logits[draw.row], *draw[1:]) for draw in draws]


def _sample_row(logits: Floats, temperature: float, top_k: int, top_p: float, min_p: float, key: int) -> int:
    if not np.isfinite(logits.max()):
        return -1
    if temperature == 0:
        return int(logits.argmax())
    ranking = np.argsort(-logits, kind="stable").astype(np.int32)
    ranked = logits[ranking].astype(np.float64)
    weights = np.exp((ranked - ranked[0]) / temperature)
    allowed = weights >= min_p
    if top_p < 1:
        allowed &= weights.cumsum() - weights < top_p * weights.sum()
    if top_k > 0:
        allowed[top_k:] = False
    allowed[0] = True
    scores = np.where(allowed, ranked + temperature * gumbel_noise(key, ranking), -np.inf)
    return int(ranking[scores == scores.max()].min())


def top_logprobs(logits: Floats, temperature: float, k: int) -> tuple[float, list[int]]:
    if not np.isfinite(logits.max()):
        return math.nan, []
    log_total = torch.logsumexp(torch.tensor(logits, dtype=torch.float64) / temperature, 0)
    return float(log_total), np.argsort(-logits, kind="stable")[:k].tolist()


def rank_drafts(
    logits: Floats,
    k: int,
    temperatures: Sequence[float],
    keys: Sequence[int],
    sharpness: float,
    token_ids: Ints | None = None,
) -> tuple[list[list[int]], list[list[float]]]:
    ids = np.arange(logits.shape[1], dtype=np.int32) if token_ids is None else token_ids
    tokens = []
    probabilities = []
    for row, temperature, key in zip(logits, temperatures, keys, strict=True):
        scores = row + temperature * gumbel_noise(key, ids)
        best = np.lexsort((ids, -scores))[: k if np.isfinite(row.max()) else 0]
        tokens.append(ids[best].tolist())
        probabilities.append(torch.from_numpy(sharpness * scores).softmax(0).numpy()[best].tolist())
    return tokens, probabilities
