"""From logits to tokens on the device: penalties, masks, noise, filters and logprobs.

A row is cut into chunks at fixed columns. One program reduces each chunk, and another combines a row's chunks.
"""
# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-incomplete-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercel.backends.cuda.inputs import (
    ADJUSTS,
    CHOICE,
    FREQUENCY_PENALTY,
    LEAST_LENGTH,
    MASKS,
    MIN_P,
    PRESENCE_PENALTY,
    RECORD,
    REPETITION_PENALTY,
    REQUEST_SLOT,
    SEED_HIGH,
    SEED_LOW,
    TEMPERATURE,
    TOP_K,
    TOP_P,
)

_CHUNK = tl.constexpr(2048)
_SWEEP = tl.constexpr(4096)  # columns that `_pick` reads at once
NO_COLUMN = tl.constexpr(1 << 30)


class Adjustments(NamedTuple):
    """What changes a request's logits before sampling. Each tensor is [request slot, token]."""

    counts: Tensor  # int32: how often the token is in the output so far
    biases: Tensor
    ends: Tensor  # int8: whether the token ends the request


class Noise(NamedTuple):
    """The sampling noise of the position `distance` after each request's root."""

    inputs: Tensor  # the input buffer
    starts: Tensor  # [request]: the root's position
    distance: int


class Ranking(NamedTuple):
    columns: Tensor  # [row, k], best first; NO_COLUMN past the end of the row
    logprobs: Tensor
    totals: Tensor  # [row, 2]: the top score, and the log of the sum of exp(score - top)


def sample(
    logits: Tensor,
    inputs: Tensor,
    tokens: Tensor,
    parents: Tensor,
    positions: Tensor,
    adjustments: Adjustments,
    out: Tensor,
) -> Tensor:
    """Return what `Sampler` would pick after each node of the trees, or -1. The adjusted logits are left in `out`."""
    rows, vocabulary = logits.shape
    chunks = triton.cdiv(vocabulary, _CHUNK.value)
    noisy = torch.empty_like(logits)
    sums = logits.new_empty(rows, chunks, 4)
    sampled = tokens.new_empty(rows)
    nodes = tokens.shape[1]
    _perturb[rows, chunks](
        logits=logits,
        out=out,
        noisy=noisy,
        sums=sums,
        inputs=inputs,
        tokens=tokens,
        parents=parents,
        positions=positions,
        counts=adjustments.counts,
        biases=adjustments.biases,
        ends=adjustments.ends,
        nodes=nodes,
        vocabulary=vocabulary,
        num_warps=8,
    )
    _pick[(rows,)](
        logits=out,
        noisy=noisy,
        sums=sums,
        sampled=sampled,
        inputs=inputs,
        positions=positions,
        nodes=nodes,
        vocabulary=vocabulary,
        CHUNKS=triton.next_power_of_2(chunks),
        num_warps=16,
    )
    return sampled


def best_columns(
    scores: Tensor,
    k: int,
    most: int,
    sharpness: float = 1.0,
    noise: Noise | None = None,
    token_ids: Tensor | None = None,
) -> Ranking:
    """Return the k best columns of softmax(sharpness * (scores + noise)).

    `most` is a power of two that bounds k for this caller. `token_ids` has the token of each column, for the noise.
    """
    rows, width = scores.shape
    chunks = triton.cdiv(width, _CHUNK.value)
    values = scores.new_empty(rows, chunks, most)
    sums = scores.new_empty(rows, chunks, 2)
    columns = torch.empty_like(values, dtype=torch.int32)
    _rank_chunk[rows, chunks](
        x=scores,
        values=values,
        columns=columns,
        sums=sums,
        inputs=noise.inputs if noise else None,
        starts=noise.starts if noise else None,
        token_ids=token_ids,
        request_rows=rows // len(noise.starts) if noise else 1,
        distance=noise.distance if noise else 0,
        k=k,
        width=width,
        sharpness=sharpness,
        MOST=most,
        num_warps=8,
    )
    size = max(k, 1)  # an empty tensor has no address
    result = Ranking(columns.new_empty(rows, size), scores.new_empty(rows, size), scores.new_empty(rows, 2))
    _rank_row[(rows,)](
        values=values,
        columns=columns,
        sums=sums,
        best=result.columns,
        logprobs=result.logprobs,
        totals=result.totals,
        k=k,
        chunks=chunks,
        MOST=most,
        CHUNKS=triton.next_power_of_2(chunks),
    )
    return result


@triton.jit
def _float(field):
    return tl.load(field).to(tl.float32, bitcast=True)


@triton.jit
def _wide(field):
    return tl.load(field).to(tl.uint32, bitcast=True).to(tl.uint64)


@triton.jit
def _split_mix(value):
    value += 0x9E3779B97F4A7C15
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9
    value = (value ^ value >> 27) * 0x94D049BB133111EB
    return value ^ value >> 31


@triton.jit
def _scramble(x):
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@triton.jit
def _noise(record, position, token):
    """The same values as the host's `gumbel_noise` under `noise_key`."""
    seed = _wide(record + SEED_HIGH) << 32 | _wide(record + SEED_LOW)
    key = _split_mix(_split_mix(seed) ^ (_wide(record + CHOICE) << 32 | position.to(tl.uint64)))
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 + 0x9E3779B97F4A7C15
    key = (key ^ key >> 27) * 0x94D049BB133111EB
    key ^= key >> 31
    hashes = _scramble(_scramble(token.to(tl.uint32) + key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    uniform = tl.minimum((hashes.to(tl.float32) + 0.5) * (1 / 4294967296), 1 - 1 / 16777216)
    # The largest noise comes from tiny uniforms. There 1 - uniform loses most of its digits, so a series is used.
    return -tl.log(tl.where(uniform < 1 / 256, uniform * (1 + uniform * (1 / 2 + uniform / 3)), -tl.log(1 - uniform)))


@triton.jit
def _best(scores, columns, eligible):
    """The highest eligible score, and the lowest column that has it."""
    top = tl.max(tl.where(eligible, scores, -float("inf")), 0)
    return top, tl.min(tl.where(eligible & (scores == top), columns, NO_COLUMN), 0)


@triton.jit
def _shifted_exp(scores, top):
    return tl.where(scores == -float("inf"), 0.0, tl.exp(scores - top))


@triton.jit(do_not_specialize=["nodes"])
def _perturb(logits, out, noisy, sums, inputs, tokens, parents, positions, counts, biases, ends, nodes, vocabulary):
    """Apply the penalties, biases and masks to one chunk of logits, and add the Gumbel noise to make scores.

    `sums` gets four values: the top logit, the sum of exp((logit - top) / temperature), the top score and its token.
    """
    row = tl.program_id(0)
    token = tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)
    position = tl.load(positions + row) + 1
    if position > 0:
        record = inputs + row // nodes * RECORD
        root = row // nodes * nodes
        inside = token < vocabulary
        places = row.to(tl.int64) * vocabulary + token
        x = tl.load(logits + places, inside, -float("inf"))
        if tl.load(record + ADJUSTS) != 0:
            own = tl.load(record + REQUEST_SLOT).to(tl.int64) * vocabulary + token
            count = tl.load(counts + own, inside, 0)
            node = row - root
            while node > 0:  # the output so far includes the path to this row
                count += (token == tl.load(tokens + root + node)).to(tl.int32)
                node = tl.load(parents + root + node)
            repetition = _float(record + REPETITION_PENALTY)
            penalised = tl.where(x > 0, x / repetition, x * repetition) - _float(record + FREQUENCY_PENALTY) * count
            x = tl.where(count > 0, penalised - _float(record + PRESENCE_PENALTY), x) + tl.load(biases + own, inside, 0)
            early = inside & (position < tl.load(record + LEAST_LENGTH))
            x = tl.where(tl.load(ends + own, early, 0) != 0, -float("inf"), x)
        masks = tl.load(record + MASKS)
        if masks >= 0:
            words = tl.load(inputs + masks + (row - root) * ((vocabulary + 31) // 32) + token // 32, inside, 0)
            x = tl.where((words >> token % 32) & 1 != 0, x, -float("inf"))
        tl.store(out + places, x, inside)

        temperature = _float(record + TEMPERATURE)
        scores = x
        top = tl.max(tl.where(x == x, x, float("inf")), 0)
        mass = 0.0
        if temperature > 0:
            scores = x + temperature * _noise(record, position, token)
            tl.store(noisy + places, scores, inside)
            mass = tl.sum(tl.where(x == -float("inf"), 0.0, tl.exp((x - top) / temperature)), 0)
        score, best = _best(scores, token, inside)
        sums += (row * tl.num_programs(1) + tl.program_id(1)) * 4
        tl.store(sums, top)
        tl.store(sums + 1, mass)
        tl.store(sums + 2, score)
        tl.store(sums + 3, best.to(tl.float32))  # exact below 2^24


@triton.jit(do_not_specialize=["nodes"])
def _pick(logits, noisy, sums, sampled, inputs, positions, nodes, vocabulary, CHUNKS: tl.constexpr):
    """Pick the token with the highest noisy score among those that pass top-k, top-p and min-p, without sorting.

    The best score is tried first. If its token fails a filter, so does every token with a lower logit. So the next
    try is the best score among the tokens that rank above the failed one.
    """
    row = tl.program_id(0)
    chunk = tl.arange(0, CHUNKS)
    chunks = (vocabulary + _CHUNK - 1) // _CHUNK
    present = (chunk < chunks) & (tl.load(positions + row) >= 0)
    sums += (row * chunks + chunk) * 4
    tops = tl.load(sums, present, -float("inf"))
    top = tl.max(tops, 0)
    _, winner = _best(tl.load(sums + 2, present, 0.0), tl.load(sums + 3, present, 0.0).to(tl.int32), present)
    winner = tl.where((tl.abs(top) < float("inf")) & (winner < vocabulary), winner, -1)
    record = inputs + row // nodes * RECORD
    temperature = _float(record + TEMPERATURE)
    top_k = tl.load(record + TOP_K)
    top_p = _float(record + TOP_P)
    min_p = _float(record + MIN_P)
    logits += row.to(tl.int64) * vocabulary
    noisy += row.to(tl.int64) * vocabulary
    if (winner >= 0) & (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        total = tl.sum(tl.load(sums + 1, present, 0.0) * tl.exp((tops - top) / temperature), 0)
        doubtful = winner >= 0
        while doubtful:
            logit = tl.load(logits + winner)
            counts = tl.zeros((_SWEEP,), tl.int32)
            masses = tl.zeros((_SWEEP,), tl.float32)
            scores = tl.full((_SWEEP,), -float("inf"), tl.float32)
            rivals = tl.full((_SWEEP,), NO_COLUMN, tl.int32)
            for start in range(0, vocabulary, _SWEEP):
                token = start + tl.arange(0, _SWEEP)
                x = tl.load(logits + token, token < vocabulary, -float("inf"))
                score = tl.load(noisy + token, token < vocabulary, -float("inf"))
                ahead = (x > logit) | ((x == logit) & (token < winner))
                counts += ahead.to(tl.int32)
                masses += tl.where(ahead, tl.exp((x - top) / temperature), 0.0)
                better = ahead & (score > scores)
                scores = tl.where(better, score, scores)
                rivals = tl.where(better, token, rivals)
            count = tl.sum(counts, 0)
            mass = tl.sum(masses, 0)
            doubtful = (count > 0) & (
                ((top_k > 0) & (count >= top_k))
                | ((top_p < 1) & (mass >= top_p * total))
                | (tl.exp((logit - top) / temperature) < min_p)
            )
            _, rival = _best(scores, rivals, rivals < NO_COLUMN)
            winner = tl.where(doubtful, rival, winner)
    tl.store(sampled + row, winner)


@triton.jit
def _list_best(scores, columns, k, values_out, columns_out, top, log_mass):
    """Write the k best scores in order, each less `top` and `log_mass`, and their columns."""
    score = tl.full((), float("inf"), tl.float32)
    column = tl.full((), -1, tl.int32)
    for index in range(k):
        later = (scores < score) | ((scores == score) & (columns > column))
        score, column = _best(scores, columns, later & (columns < NO_COLUMN))
        tl.store(values_out + index, score - top - log_mass)
        tl.store(columns_out + index, column)


@triton.jit(do_not_specialize=["request_rows", "distance", "k"])
def _rank_chunk(
    x, values, columns, sums, inputs, starts, token_ids, request_rows, distance, k, width, sharpness,
    MOST: tl.constexpr,
):  # fmt: skip
    """List one chunk's k best scores, and store its top score and its sum for the softmax."""
    row = tl.program_id(0)
    column = tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)
    inside = column < width
    chunk = row * tl.num_programs(1) + tl.program_id(1)
    scores = tl.load(x + row.to(tl.int64) * width + column, inside, -float("inf"))
    if inputs is not None:
        record = inputs + row // request_rows * RECORD
        temperature = _float(record + TEMPERATURE)
        if temperature > 0:
            token = column if token_ids is None else tl.load(token_ids + column, inside, 0)
            scores += temperature * _noise(record, tl.load(starts + row // request_rows) + distance, token)
    scores *= sharpness
    top = tl.max(scores, 0)
    tl.store(sums + 2 * chunk, top)
    tl.store(sums + 2 * chunk + 1, tl.sum(_shifted_exp(scores, top), 0))
    _list_best(scores, tl.where(inside, column, NO_COLUMN), k, values + chunk * MOST, columns + chunk * MOST, 0.0, 0.0)


@triton.jit(do_not_specialize=["k", "chunks"])
def _rank_row(values, columns, sums, best, logprobs, totals, k, chunks, MOST: tl.constexpr, CHUNKS: tl.constexpr):
    """Join the lists and the sums of a row's chunks."""
    row = tl.program_id(0)
    chunk = tl.arange(0, CHUNKS)
    entry = tl.arange(0, CHUNKS * MOST)
    sums += 2 * (row * chunks + chunk)
    tops = tl.load(sums, chunk < chunks, -float("inf"))
    top = tl.max(tops, 0)
    log_mass = tl.log(tl.sum(tl.load(sums + 1, chunk < chunks, 0.0) * _shifted_exp(tops, top), 0))
    tl.store(totals + 2 * row, top)
    tl.store(totals + 2 * row + 1, log_mass)
    places = row * chunks * MOST + entry
    listed = (entry < chunks * MOST) & (entry % MOST < k)
    scores = tl.load(values + places, listed, -float("inf"))
    candidates = tl.load(columns + places, listed, NO_COLUMN)
    _list_best(scores, candidates, k, logprobs + row * k, best + row * k, top, log_mass)
