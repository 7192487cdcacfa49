"""The `cuda` backend for the eager runner.

A model that is spread over ranks needs that runner, since ranks synchronise before each pass and a CUDA graph cannot.
"""

from collections.abc import Sequence

from tercel.backends.base import Draw, Floats, Ints
from tercel.backends.cpu import CpuBackend
from tercel.backends.cuda.backend import CudaBackend
from tercel.backends.cuda.device import Gpu

_SAMPLING_THREADS = 8  # more threads would mostly busy-wait while the GPU runs the step


class HostDrivenBackend(CudaBackend):
    """Adds sampling on the CPU, since the eager runner reads the logits back."""

    def __init__(self, device: Gpu, threads: int | None, cublas: bool, dtype: str) -> None:
        super().__init__(device, threads, cublas, dtype)
        self._host = CpuBackend(min(self.threads, _SAMPLING_THREADS))
        self.instruction_set += f", sampling on {self._host.instruction_set}"
        self.kernel_version += f", {self._host.kernel_version}"

    def sample(self, logits: Floats, draws: Sequence[Draw]) -> list[int]:
        return self._host.sample(logits, draws)

    def top_logprobs(self, logits: Floats, temperature: float, k: int) -> tuple[float, list[int]]:
        return self._host.top_logprobs(logits, temperature, k)

    def rank_drafts(
        self,
        logits: Floats,
        k: int,
        temperatures: Sequence[float],
        keys: Sequence[int],
        sharpness: float,
        token_ids: Ints | None = None,
    ) -> tuple[list[list[int]], list[list[float]]]:
        return self._host.rank_drafts(logits, k, temperatures, keys, sharpness, token_ids)
