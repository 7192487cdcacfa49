"""The lists of logprobs in a reply, which can have millions of entries.

A server keeps them as JSON text. That takes a fifth of the memory, gives the garbage collector nothing to walk, and
spreads the encoding over the steps, whereas encoding it all at the end would hold the GIL for seconds.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

import msgspec

T = TypeVar("T")

_POSITIONS_PER_BATCH = 32
_PIECE_BYTES = 64 << 10
_GAP = b"\0"  # marks where an encoded list goes; JSON text never has this byte


class ObjectList:
    """A growing list of Python objects, for a caller in this process."""

    def __init__(self) -> None:
        self._items: list[object] = []

    def extend(self, items: list[object]) -> None:
        self._items += items

    def snapshot(self) -> object:
        return list(self._items)


class EncodedList:
    """A growing list kept as JSON text. Only `encode` and `encode_in_pieces` can read its snapshots."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._tail = bytearray(b"[")
        self._separator = b""

    def extend(self, items: list[object]) -> None:
        if not items:
            return
        self._tail += self._separator + msgspec.json.encode(items)[1:-1]
        self._separator = b","
        if len(self._tail) >= _PIECE_BYTES:
            self._pieces.append(bytes(self._tail))
            self._tail = bytearray()

    def snapshot(self) -> object:
        return _Pieces([*self._pieces, bytes(self._tail + b"]")])


GrowingList = ObjectList | EncodedList


class _Pieces:
    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces


def list_type(encoded: bool) -> type[GrowingList]:
    return EncodedList if encoded else ObjectList


def in_batches(positions: Iterable[T]) -> Iterator[list[T]]:
    """A few positions at a time, so that a long prompt's entries are never all objects at once."""
    iterator = iter(positions)
    while batch := list(islice(iterator, _POSITIONS_PER_BATCH)):
        yield batch


def encode(value: object) -> bytes:
    return msgspec.json.encode(value, enc_hook=_joined)


def encode_in_pieces(value: object) -> list[bytes]:
    """The same text as `encode` gives, without a copy of the encoded lists."""
    lists: list[_Pieces] = []

    def leave_gap(snapshot: _Pieces) -> msgspec.Raw:
        lists.append(snapshot)
        return msgspec.Raw(_GAP)

    first, *others = msgspec.json.encode(value, enc_hook=leave_gap).split(_GAP)
    pieces = [first]
    for snapshot, following in zip(lists, others, strict=True):
        pieces += [*snapshot.pieces, following]
    return pieces


def _joined(snapshot: _Pieces) -> msgspec.Raw:
    return msgspec.Raw(b"".join(snapshot.pieces))
