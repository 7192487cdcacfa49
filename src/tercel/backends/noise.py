"""The sampling noise, in NumPy. csrc/kernels/logits.h computes the same function, within rounding."""

import numpy as np
from numpy.typing import NDArray

from tercel.backends.base import Ints

MASK_64 = 2**64 - 1


def gumbel_noise(key: int, token_ids: Ints) -> NDArray[np.float64]:
    """Return Gumbel noise from a hash of a 64-bit key and each token id. It is at most 22.9, a draw of 1 in 2**33."""
    key = ((key ^ key >> 30) * 0xBF58476D1CE4E5B9 + 0x9E3779B97F4A7C15) & MASK_64
    key = (key ^ key >> 27) * 0x94D049BB133111EB & MASK_64
    key ^= key >> 31
    hashes = _scramble(_scramble(token_ids.astype(np.uint32) + np.uint32(key & 0xFFFFFFFF)) ^ np.uint32(key >> 32))
    uniform = np.minimum(((hashes + 0.5) * 2.0**-32).astype(np.float32), 1 - 2.0**-24)
    return -np.log(-np.log1p(-uniform.astype(np.float64)))


def _scramble(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    for shift, factor in [(16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)]:
        x = np.multiply(x ^ x >> shift, factor, dtype=np.uint32)
    return x
