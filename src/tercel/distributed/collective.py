"""Exchanges among a set of ranks, on torch.distributed. Every one of them is an all-to-all that carries its counts."""

from collections.abc import Iterable
from typing import Any, TypeAlias, TypeVar

import msgspec
import numpy as np
import torch

from tercel.backends.base import Backend, Tensor
from tercel.core.errors import RankLost
from tercel.distributed.layout import RankCounts

Message = TypeVar("Message")
Rows: TypeAlias = Any  # a NumPy array, or a torch tensor on any device

_FIRST_FRAME = 504  # bytes; a message that fits takes one exchange instead of two


class Collective:
    """Exchanges among a group of ranks. Every rank must make the same calls in the same order."""

    def __init__(self, process_group: Any, gpu_group: Any = None) -> None:
        self._group = process_group
        self._gpu_group = gpu_group
        self.rank: int = process_group.rank()
        self.size: int = process_group.size()

    def counts(self, counts: Iterable[int]) -> RankCounts:
        return RankCounts(tuple(map(int, counts)), self.size)

    def all_to_all(self, rows: Rows, sent: RankCounts, received: RankCounts) -> Rows:
        """Send consecutive runs of `rows` to the ranks in order, and return what they sent, in the same order."""
        if self.size == 1:
            return rows
        is_array = isinstance(rows, np.ndarray)
        source = torch.from_numpy(np.require(rows, requirements=["C", "W"])) if is_array else rows.contiguous()
        result = source.new_empty(sum(received.counts), *rows.shape[1:])
        group = self._gpu_group if source.is_cuda else self._group
        try:
            group.alltoall_base(result, source, received.counts, sent.counts).wait()
        except RuntimeError as error:
            cause = "did not answer within --dist-timeout" if "Timed out" in str(error) else "has ended"
            raise RankLost(f"another rank {cause}") from error
        return result.numpy() if is_array else result

    def gather(self, rows: Rows, counts: RankCounts) -> Rows:
        """All-gather: return every rank's rows, on every rank."""
        copies = (np.concatenate if isinstance(rows, np.ndarray) else torch.cat)([rows] * self.size)
        return self.all_to_all(copies, self.counts([len(rows)] * self.size), counts)

    def share(self, message: Message, kind: Any) -> list[Message]:
        """Return every rank's message, on every rank. `kind` is the messages' type; nothing is pickled."""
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


def as_rows(backend: Backend, x: Tensor) -> Rows:
    """The tensor in a form that a collective can send. A GPU's tensor stays on the GPU."""
    return x if isinstance(x, torch.Tensor) else backend.to_numpy(x)


def as_tensor(backend: Backend, rows: Rows) -> Tensor:
    return rows.contiguous() if isinstance(rows, torch.Tensor) else backend.from_numpy(np.ascontiguousarray(rows))
