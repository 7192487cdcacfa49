"""From logits to tokens on the device: penalties, masks, noise, filters and logprobs.

A row is cut into chunks at fixed columns. One program sums up each chunk, and one more joins a row's chunks.
"""
# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-incomplete-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercel.backends.cuda.inbox import (
    ADJUSTS,
    CHOICE,
    FREQUENCY_PENALTY,
    LANE,
    LEAST_LENGTH,
    MASKS,
    MIN_P,
    PRESENCE_PENALTY,
    RECORD,
    REPETITION_PENALTY,
    SEED_HIGH,
    SEED_LOW,
    TEMPERATURE,
    TOP_K,
    TOP_P,
)  # fmt: skip

_CHUNK = tl.constexpr(2048)
_SWEEP = tl.constexpr(4096)
NO_COLUMN = tl.constexpr(1 << 30)


class Adjustments(NamedTuple):
    """Each is [lane, token]."""

    counts: Tensor  # int32: in the output so far
    biases: Tensor
    ends: Tensor  # int8


class Ranking(NamedTuple):
    columns: Tensor  # [row, rank], best first; NO_COLUMN past the end of the row
    logprobs: Tensor
    totals: Tensor  # [row, 2]: a column's logprob is its score minus the first, minus the second


def sample(
    logits: Tensor, inbox: Tensor, tokens: Tensor, parents: Tensor, positions: Tensor, lanes: Adjustments, out: Tensor
) -> Tensor:
    """What `Sampler` would pick after each node of the trees, or -1. The adjusted logits are left in `out`."""
    rows, vocabulary = logits.shape
    chunks = triton.cdiv(vocabulary, _CHUNK.value)
    noisy = torch.empty_like(logits)
    sums = logits.new_empty(rows, chunks, 4)
    sampled = tokens.new_empty(rows)
    nodes = tokens.shape[1]
    _perturb[rows, chunks](
        logits, out, noisy, sums, inbox, tokens, parents, positions, *lanes, nodes, vocabulary, num_warps=8
    )
    block = triton.next_power_of_2(chunks)
    _pick[(rows,)](out, noisy, sums, sampled, inbox, positions, nodes, vocabulary, CHUNKS=block, num_warps=16)
    return sampled


def rank(
    scores: Tensor,
    k: int,
    most: int,
    sharpness: float = 1.0,
    noise: tuple[Tensor, Tensor, int] | None = None,
    token_ids: Tensor | None = None,
) -> Ranking:
    """The k best columns of softmax(sharpness * scores). `most` is a power of two that bounds k for this caller.

    `noise` is the inbox, each request's start, and a distance: scores first get the sampling noise of that position.
    """
    rows, width = scores.shape
    chunks = triton.cdiv(width, _CHUNK.value)
    inbox, starts, distance = noise or (None, None, 0)
    values = scores.new_empty(rows, chunks, most)
    sums = scores.new_empty(rows, chunks, 2)
    columns = torch.empty_like(values, dtype=torch.int32)
    each = 1 if starts is None else rows // len(starts)
    _rank_chunk[rows, chunks](
        scores, values, columns, sums, inbox, starts, token_ids, each, distance, k, width, sharpness, most, num_warps=8
    )
    size = max(k, 1)  # an empty tensor has no address
    result = Ranking(columns.new_empty(rows, size), scores.new_empty(rows, size), scores.new_empty(rows, 2))
    _rank_row[(rows,)](values, columns, sums, *result, k, chunks, most, triton.next_power_of_2(chunks))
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
    """`gumbel_noise` under `noise_key`."""
    seed = _wide(record + SEED_HIGH) << 32 | _wide(record + SEED_LOW)
    key = _split_mix(_split_mix(seed) ^ (_wide(record + CHOICE) << 32 | position.to(tl.uint64)))
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 + 0x9E3779B97F4A7C15
    key = (key ^ key >> 27) * 0x94D049BB133111EB
    key ^= key >> 31
    hashes = _scramble(_scramble(token.to(tl.uint32) + key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    uniform = tl.minimum((hashes.to(tl.float32) + 0.5) * (1 / 4294967296), 1 - 1 / 16777216)
    # The winners have tiny uniforms, for which 1 - uniform loses most of its digits.
    return -tl.log(tl.where(uniform < 1 / 256, uniform * (1 + uniform * (1 / 2 + uniform / 3)), -tl.log(1 - uniform)))


@triton.jit
def _best(scores, columns, eligible):
    """The highest eligible score, and the lowest column that has it."""
    top = tl.max(tl.where(eligible, scores, -float("inf")), 0)
    return top, tl.min(tl.where(eligible & (scores == top), columns, NO_COLUMN), 0)


@triton.jit
def _odds(scores, top):
    return tl.where(scores == -float("inf"), 0.0, tl.exp(scores - top))


@triton.jit(do_not_specialize=["nodes"])
def _perturb(logits, out, noisy, sums, inbox, tokens, parents, positions, counts, biases, ends, nodes, vocabulary):
    row = tl.program_id(0)
    token = tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)
    position = tl.load(positions + row) + 1
    if position > 0:
        record = inbox + row // nodes * RECORD
        root = row // nodes * nodes
        inside = token < vocabulary
        places = row.to(tl.int64) * vocabulary + token
        x = tl.load(logits + places, inside, -float("inf"))
        if tl.load(record + ADJUSTS) != 0:
            own = tl.load(record + LANE).to(tl.int64) * vocabulary + token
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
            words = tl.load(inbox + masks + (row - root) * ((vocabulary + 31) // 32) + token // 32, inside, 0)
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
def _pick(logits, noisy, sums, sampled, inbox, positions, nodes, vocabulary, CHUNKS: tl.constexpr):
    """Needs no sort. If the noisy winner fails a filter, so does every lesser token, and the rest compete again."""
    row = tl.program_id(0)
    chunk = tl.arange(0, CHUNKS)
    chunks = (vocabulary + _CHUNK - 1) // _CHUNK
    present = (chunk < chunks) & (tl.load(positions + row) >= 0)
    sums += (row * chunks + chunk) * 4
    tops = tl.load(sums, present, -float("inf"))
    top = tl.max(tops, 0)
    _, winner = _best(tl.load(sums + 2, present, 0.0), tl.load(sums + 3, present, 0.0).to(tl.int32), present)
    winner = tl.where((tl.abs(top) < float("inf")) & (winner < vocabulary), winner, -1)
    record = inbox + row // nodes * RECORD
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
def _list_best(scores, columns, k, values_out, columns_out, first, second):
    """Write the k best in order, each less `first` and `second`."""
    score = tl.full((), float("inf"), tl.float32)
    column = tl.full((), -1, tl.int32)
    for index in range(k):
        later = (scores < score) | ((scores == score) & (columns > column))
        score, column = _best(scores, columns, later & (columns < NO_COLUMN))
        tl.store(values_out + index, score - first - second)
        tl.store(columns_out + index, column)


@triton.jit(do_not_specialize=["each", "distance", "k"])
def _rank_chunk(
    x, values, columns, sums, inbox, starts, token_ids, each, distance, k, width, sharpness, MOST: tl.constexpr
):
    row = tl.program_id(0)
    column = tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)
    inside = column < width
    chunk = row * tl.num_programs(1) + tl.program_id(1)
    scores = tl.load(x + row.to(tl.int64) * width + column, inside, -float("inf"))
    if inbox is not None:
        record = inbox + row // each * RECORD
        temperature = _float(record + TEMPERATURE)
        if temperature > 0:
            token = column if token_ids is None else tl.load(token_ids + column, inside, 0)
            scores += temperature * _noise(record, tl.load(starts + row // each) + distance, token)
    scores *= sharpness
    top = tl.max(scores, 0)
    tl.store(sums + 2 * chunk, top)
    tl.store(sums + 2 * chunk + 1, tl.sum(_odds(scores, top), 0))
    _list_best(scores, tl.where(inside, column, NO_COLUMN), k, values + chunk * MOST, columns + chunk * MOST, 0.0, 0.0)


@triton.jit(do_not_specialize=["k", "chunks"])
def _rank_row(values, columns, sums, best, logprobs, totals, k, chunks, MOST: tl.constexpr, CHUNKS: tl.constexpr):
    row = tl.program_id(0)
    chunk = tl.arange(0, CHUNKS)
    entry = tl.arange(0, CHUNKS * MOST)
    sums += 2 * (row * chunks + chunk)
    tops = tl.load(sums, chunk < chunks, -float("inf"))
    top = tl.max(tops, 0)
    log_mass = tl.log(tl.sum(tl.load(sums + 1, chunk < chunks, 0.0) * _odds(tops, top), 0))
    tl.store(totals + 2 * row, top)
    tl.store(totals + 2 * row + 1, log_mass)
    places = row * chunks * MOST + entry
    listed = (entry < chunks * MOST) & (entry % MOST < k)
    scores = tl.load(values + places, listed, -float("inf"))
    candidates = tl.load(columns + places, listed, NO_COLUMN)
    _list_best(scores, candidates, k, logprobs + row * k, best + row * k, top, log_mass)
