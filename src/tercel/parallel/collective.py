"""Exchanges among a set of ranks, on torch.distributed. Every one of them is an all-to-all that carries its counts."""

from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from tercel.core.errors import RankLost
from tercel.parallel.layout import RankCounts

Message = TypeVar("Message")

_FIRST_FRAME = 504  # bytes; a message that fits takes one exchange instead of two


class Collective:
    """Every rank must make the same calls in the same order."""

    def __init__(self, process_group: Any) -> None:
        self._group = process_group
        self.rank: int = process_group.rank()
        self.size: int = process_group.size()

    def counts(self, counts: Iterable[int]) -> RankCounts:
        return RankCounts(tuple(map(int, counts)), self.size)

    def all_to_all(self, rows: NDArray[Any], sent: RankCounts, received: RankCounts) -> NDArray[Any]:
        """Send consecutive runs of `rows` to the ranks in order, and return what they sent, in the same order."""
        if self.size == 1:
            return rows
        result = np.empty((sum(received.counts), *rows.shape[1:]), rows.dtype)
        source = torch.from_numpy(np.require(rows, requirements=["C", "W"]))
        try:
            self._group.alltoall_base(torch.from_numpy(result), source, received.counts, sent.counts).wait()
        except RuntimeError as error:
            cause = "did not answer within --dist-timeout" if "Timed out" in str(error) else "has ended"
            raise RankLost(f"another rank {cause}") from error
        return result

    def gather(self, rows: NDArray[Any], counts: RankCounts) -> NDArray[Any]:
        """Every rank's rows, on every rank."""
        return self.all_to_all(np.concatenate([rows] * self.size), self.counts([len(rows)] * self.size), counts)

    def share(self, message: Message, kind: Any) -> list[Message]:
        """Every rank's message, on every rank. `kind` is its type; nothing is pickled."""
        if self.size == 1:
            return [message]
        payload = msgspec.msgpack.encode(message)
        frame = len(payload).to_bytes(8, "little") + payload[:_FIRST_FRAME].ljust(_FIRST_FRAME)
        frames = self.gather(np.frombuffer(frame, np.uint8)[None], self.counts([1] * self.size))
        lengths = [int.from_bytes(frame[:8].tobytes(), "little") for frame in frames]
        payloads = [frame[8 : 8 + length].tobytes() for frame, length in zip(frames, lengths, strict=True)]
        rest = self.counts(max(length - _FIRST_FRAME, 0) for length in lengths)
        if any(rest.counts):
            tails = np.split(self.gather(np.frombuffer(payload[_FIRST_FRAME:], np.uint8), rest), np.cumsum(rest.counts))
            payloads = [head + tail.tobytes() for head, tail in zip(payloads, tails, strict=False)]
        return [msgspec.msgpack.decode(payload, type=kind) for payload in payloads]
