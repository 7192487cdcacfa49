"""What both the products and attention use: the RMS norm, and checked indices."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tercel.backends import base
from tercel.backends.base import Ints
from tercel.core.errors import InvariantError


@dataclass(slots=True)
class Norm(base.Norm):
    weight: Tensor
    eps: float


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def checked_indices(values: Sequence[int] | Ints, limit: int, what: str) -> Tensor:
    for value in values:
        if not 0 <= value < limit:
            raise InvariantError(f"{what} {value} is outside [0, {limit})")
    return torch.tensor(values, dtype=torch.long)
