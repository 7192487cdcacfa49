"""Error flags for indices that are computed on the device. A kernel skips a bad index, and sets a flag for the host."""
# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-incomplete-defs

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tercel.backends.cuda.device import Gpu
from tercel.core.errors import InvariantError

_MEANINGS = (
    "a row or a token outside its tensor",
    "an expert outside its group",
    "a tree node past its request's lease",
    "a page outside its store",
    "a recurrent state outside its store",
)
BAD_ROW, BAD_MEMBER, PAST_LEASE, BAD_PAGE, BAD_STATE = map(tl.constexpr, range(len(_MEANINGS)))


class Faults:
    def __init__(self, device: Gpu) -> None:
        self._device = device
        self.flags = torch.zeros(len(_MEANINGS), dtype=torch.int32, device=device.place)

    def watch(self) -> Callable[[], None]:
        """Start to read the flags back. Calling the result waits for them, and raises if any is set."""
        download = self._device.download(self.flags)

        def check() -> None:
            found = [meaning for meaning, flag in zip(_MEANINGS, download(), strict=True) if flag]
            if found:
                raise InvariantError(f"a kernel on the GPU met {' and '.join(found)}")

        return check

    def check(self) -> None:
        self.watch()()


@triton.jit
def report(flags, kind: tl.constexpr, happened):
    tl.store(flags + kind, 1, happened)


@triton.jit
def any_of(mask):
    return tl.max(mask.to(tl.int32), 0) > 0
