"""The operations that models are written in, and their implementations."""

import os
from importlib.util import find_spec

from tercel.backends.base import Backend, as_backend
from tercel.backends.recurrent import with_states
from tercel.core.errors import LoadError

_NVIDIA_DRIVER = ("/dev/nvidiactl", "/dev/dxg")  # on Linux, and under WSL


class Unsupported(LoadError):
    """Something that the `cuda` backend cannot do, though the `cpu` backend may."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"--device cuda cannot be used: {reason}")


def cuda_installed() -> bool:
    return bool(find_spec("torch") and find_spec("triton"))


def gpu_likely() -> bool:
    """Guess whether there is a usable GPU. This imports nothing, so that a machine without one never loads torch."""
    return any(map(os.path.exists, _NVIDIA_DRIVER)) and cuda_installed()


def gpu_environment(first: int, count: int, turn: int = 0) -> dict[str, str]:
    """Return the environment for a child process that sees `count` of the visible GPUs, starting at `first`.

    The list is rotated by `turn`, since a process runs on the first GPU that it sees.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(first + count))))
    own = visible.split(",")[first : first + count]
    return os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(own[turn:] + own[:turn])}


def create_backend(device: str, threads: int | None = None, cublas: bool = False, dtype: str = "auto") -> Backend:
    """Create the eager runner's backend. Only the chosen one is imported, so that `cpu` never loads torch."""
    if device in ("auto", "cpu"):
        from tercel.backends.cpu import CpuBackend

        cpu = CpuBackend(threads)
        with_states(cpu)
        return as_backend(cpu)
    if device == "cuda":
        from tercel.backends.cuda.device import Gpu
        from tercel.backends.cuda.host_driven import HostDrivenBackend

        cuda = HostDrivenBackend(Gpu(), threads, cublas, dtype)
        with_states(cuda)
        return as_backend(cuda)
    try:
        from tercel.backends.torch import TorchBackend
    except ModuleNotFoundError as error:
        raise LoadError(f"--device {device} needs PyTorch: install Tercel with its `torch` extra") from error
    twin = TorchBackend(threads)
    with_states(twin)
    return as_backend(twin)
