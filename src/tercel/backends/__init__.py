"""The operations that models are written in, and their implementations."""

from tercel.backends.base import Backend
from tercel.core.errors import LoadError


def create_backend(device: str, threads: int | None = None) -> Backend:
    """Import only the chosen backend, so that `cpu` never loads torch."""
    if device == "cpu":
        from tercel.backends.cpu import CpuBackend

        return CpuBackend(threads)
    try:
        from tercel.backends.torch import TorchBackend
    except ModuleNotFoundError as error:
        raise LoadError(f"--device {device} needs PyTorch: install Tercel with its `torch` extra") from error
    return TorchBackend(threads)
