"""The GPU's kernels under the ordinary runner. Ranks need that: they agree before each pass, which a graph cannot."""

from typing import Any

from tercel.backends.cpu import CpuBackend
from tercel.backends.cuda.backend import CudaBackend
from tercel.backends.cuda.device import Gpu


class HostDrivenBackend(CudaBackend):
    """That runner reads logits back, so the native kernels sample them."""

    def __init__(self, device: Gpu, threads: int | None, cublas: bool) -> None:
        super().__init__(device, threads, cublas)
        self._host = CpuBackend(threads)
        self.instruction_set += f", sampling on {self._host.instruction_set}"

    def sample(self, *arguments: Any, **options: Any) -> int:
        return self._host.sample(*arguments, **options)

    def top_logprobs(self, *arguments: Any, **options: Any) -> tuple[float, list[int]]:
        return self._host.top_logprobs(*arguments, **options)

    def rank_drafts(self, *arguments: Any, **options: Any) -> tuple[list[list[int]], list[list[float]]]:
        return self._host.rank_drafts(*arguments, **options)
