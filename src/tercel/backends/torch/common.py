"""What the `torch` backend's modules share: the RMS norm, and index tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tercel.backends import base
from tercel.backends.base import Ints
from tercel.backends.checks import checked_indices


@dataclass(slots=True)
class Norm(base.Norm):
    weight: Tensor
    eps: float


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def index_tensor(values: Sequence[int] | Ints, limit: int, what: str) -> Tensor:
    """Return the values as a tensor, or raise if one is outside [0, limit)."""
    return torch.from_numpy(checked_indices(values, limit, what))
