"""The operations that models are written in, and their implementations."""

import os
from importlib.util import find_spec

from tercel.backends.base import Backend
from tercel.core.errors import LoadError

_NVIDIA_DRIVER = ("/dev/nvidiactl", "/dev/dxg")  # on Linux, and under WSL


class Unsupported(LoadError):
    """The `cuda` backend cannot do this, though the `cpu` backend may."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"--device cuda cannot be used: {reason}")


def cuda_installed() -> bool:
    return bool(find_spec("torch") and find_spec("triton"))


def gpu_likely() -> bool:
    """Imports nothing, so that a machine without a GPU never loads torch."""
    return any(map(os.path.exists, _NVIDIA_DRIVER)) and cuda_installed()


def create_backend(device: str, threads: int | None = None) -> Backend:
    """Import only the chosen backend, so that `cpu` never loads torch. `engine.cuda` makes its own."""
    if device in ("auto", "cpu"):
        from tercel.backends.cpu import CpuBackend

        return CpuBackend(threads)
    try:
        from tercel.backends.torch import TorchBackend
    except ModuleNotFoundError as error:
        raise LoadError(f"--device {device} needs PyTorch: install Tercel with its `torch` extra") from error
    return TorchBackend(threads)
