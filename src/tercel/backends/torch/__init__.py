"""The slow twin of every kernel, in plain, differentiable PyTorch. It computes in float32, whatever the format."""

from tercel.backends.torch.backend import TorchBackend

__all__ = ["TorchBackend"]
