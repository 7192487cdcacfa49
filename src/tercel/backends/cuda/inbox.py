"""The format of a step's one upload: a record for each request, and then the lists that the records point to."""

import struct
from typing import NamedTuple

import triton.language as tl


class Record(NamedTuple):
    """Every field takes 32 bits. An offset counts such words from the start of the inbox. The default is padding."""

    lane: int = -1  # the request's row in the tables that stay on the device
    start: int = 0  # its committed KV; or -1, with `token`, where the host has not yet seen the last step's outcome
    token: int = 0  # the root
    leased: int = 0
    pages: int = 0  # the offset of a list with the offset of each cache group's page table
    nodes: int = 0  # that the host drafted; or DRAFTS
    tree: int = 0  # the offset of their tokens, which their parents follow; the root is node 0
    masks: int = -1  # the offset of the bit masks of the allowed tokens, for the root and then each node
    adjusts: int = 0  # whether the lane's counts, biases and end tokens apply
    least_length: int = 0  # no end token may take a position below this
    seed_low: int = 0
    seed_high: int = 0
    choice: int = 0
    top_k: int = -1
    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0


pack_record = struct.Struct("=10i3Ii6f").pack

RECORD = tl.constexpr(len(Record._fields))
DRAFTS = tl.constexpr(-1)  # the draft model grows this request's tree
(
    LANE, START, TOKEN, LEASED, PAGES, NODES, TREE, MASKS, ADJUSTS, LEAST_LENGTH, SEED_LOW, SEED_HIGH, CHOICE, TOP_K,
    TEMPERATURE, TOP_P, MIN_P, FREQUENCY_PENALTY, PRESENCE_PENALTY, REPETITION_PENALTY,
) = map(tl.constexpr, range(RECORD.value))  # fmt: skip
