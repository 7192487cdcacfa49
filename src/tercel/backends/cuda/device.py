"""Everything that needs a real GPU: copies, timing and CUDA graphs."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import numpy as np
import torch
import triton
import triton.testing
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tercel.backends import Unsupported
from tercel.core.errors import TercelError

Region: TypeAlias = Callable[[], object]  # launches kernels, and reads and writes only tensors that outlive it
Download: TypeAlias = Callable[[], NDArray[Any]]  # waits for a copy that is under way

_CAUSE_LENGTH = 400


class Gpu:
    """One GPU. Everything runs in order on one stream, so a later launch cannot disturb an earlier one."""

    place = torch.device("cuda")
    interpreted = False  # tests put a stand-in here, which runs the kernels in Triton's interpreter

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise Unsupported("PyTorch finds no GPU")
        chip = torch.cuda.get_device_properties(self.place)
        if chip.major < 8:
            raise Unsupported(f"the {chip.name} is older than Ampere (compute capability 8.0)")
        self.name = f"sm_{chip.major}{chip.minor} triton {triton.__version__}"
        self.count: int = torch.cuda.device_count()  # the visible GPUs, of which this is the first
        # In bytes. PyTorch's stubs lack this property.
        self.shared_memory: int = chip.shared_memory_per_block_optin  # type: ignore[attr-defined]

    def upload(self, array: NDArray[np.generic], into: Tensor | None = None) -> Tensor:
        """Start a copy to the device. PyTorch does not reuse the pinned buffer until the device has read it."""
        pinned = torch.from_numpy(array).pin_memory()
        return (torch.empty_like(pinned, device=self.place) if into is None else into).copy_(pinned, non_blocking=True)

    def copy_in(self, array: NDArray[np.generic]) -> Tensor:
        """Copy an array of any size to the device, and wait for that."""
        array = np.require(array, requirements=["C", "W"])
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(self.place)
        return torch.from_numpy(array).to(self.place)

    def download(self, x: Tensor) -> Download:
        """Start a copy to the host."""
        pinned = torch.empty(x.shape, dtype=x.dtype, pin_memory=True).copy_(x, non_blocking=True)
        arrived = torch.cuda.Event()
        arrived.record()

        def wait() -> NDArray[Any]:
            arrived.synchronize()
            return pinned.numpy()

        return wait

    def timed(self, region: Region) -> Callable[[], float]:
        """Launch the region. Calling the result waits for the region, and gives its seconds on the device."""
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        region()
        end.record()

        def wait() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3

        return wait

    def cold_seconds(self, region: Region) -> float:
        """Measure the region when nothing that it reads is in the L2 cache."""
        return float(triton.testing.do_bench(region, warmup=1, rep=5, return_mode="median")) / 1e3

    def capture(self, regions: Sequence[Region]) -> list[Region]:
        """Capture a graph of each region. The graphs share their scratch memory, so pass the largest first."""
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        replays = list[Region]()
        for region in regions:
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                region()  # compiles and tunes, which cannot happen inside a capture
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                region()
            replays.append(graph.replay)
        return replays

    def release_cache(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def free_memory(self) -> int:
        torch.cuda.synchronize()
        return int(torch.cuda.mem_get_info()[0])


def upload_ints(device: Gpu, values: ArrayLike) -> Tensor:
    return device.upload(np.array(values, np.int32))


@contextmanager
def reporting_failures(compiling: bool) -> Iterator[None]:
    """Turn the errors of a failed start into `Unsupported`, with their cause.

    Running out of GPU memory always counts. With `compiling`, so does any error from Triton or CUDA.
    """
    try:
        yield
    except torch.OutOfMemoryError as error:
        advice = "try a quantised model, or lower --max-running-requests or --chunked-prefill-size"
        raise Unsupported(f"too little GPU memory; {advice}. {str(error).splitlines()[0]}") from None
    except (TercelError, MemoryError):
        raise
    except Exception as error:  # their errors share no base class, and include that of a missing C compiler
        if not compiling:
            raise
        cause = " ".join(str(error).split())[-_CAUSE_LENGTH:]  # a compiler's message ends with its reason
        raise Unsupported(f"its kernels failed to compile or to run ({type(error).__name__}: {cause})") from error


def release_memory() -> None:
    """Give back what a failed start has left in PyTorch's cache."""
    gc.collect()
    with suppress(RuntimeError):  # after a kernel has crashed, every call to CUDA raises
        torch.cuda.empty_cache()
