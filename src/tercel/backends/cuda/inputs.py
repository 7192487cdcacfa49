"""The format of the input buffer, which is all that the host uploads for a round.

The buffer has a `Record` for each request, and then the lists that the records point to.
"""

import struct
from typing import NamedTuple

import triton.language as tl


class Record(NamedTuple):
    """One request's inputs. A field takes 32 bits, and an offset counts such words. The default record is padding."""

    request_slot: int = -1  # the request's row in the tables that stay on the device
    start: int = 0  # the root's position; -1 takes the position and the root that the last round left on the device
    token: int = 0  # the root
    leased: int = 0  # KV slots
    pages: int = 0  # the offset of a list with the offset of each cache group's page table
    nodes: int = 0  # how many nodes the host drafted, or MODEL_DRAFTS
    tree: int = 0  # the offset of those nodes' tokens, and then their parents; the root is node 0
    masks: int = -1  # the offset of the bit masks of the allowed tokens, for the root and then each node
    adjusts: int = 0  # whether the request slot's `Adjustments` apply
    least_length: int = 0  # tokens that end the request are masked at positions below this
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

RECORD = tl.constexpr(len(Record._fields))  # the words in a record
MODEL_DRAFTS = tl.constexpr(-1)  # the draft model grows this request's tree
# Each field's offset in a record, for the kernels.
(
    REQUEST_SLOT, START, TOKEN, LEASED, PAGES, NODES, TREE, MASKS, ADJUSTS, LEAST_LENGTH, SEED_LOW, SEED_HIGH, CHOICE,
    TOP_K, TEMPERATURE, TOP_P, MIN_P, FREQUENCY_PENALTY, PRESENCE_PENALTY, REPETITION_PENALTY,
) = map(tl.constexpr, range(RECORD.value))  # fmt: skip
