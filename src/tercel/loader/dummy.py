"""`--load-format dummy`: random weights in place of a checkpoint's, for measuring what a model of some shape costs."""

import math
from pathlib import Path

import ml_dtypes
import numpy as np

from tercel.backends.base import StoredArray
from tercel.loader.checkpoint import Checkpoint
from tercel.models.tensors import StoredTensor

_PERIOD = 1_000_003  # a prime, so that no two rows of a matrix are equal


class DummyCheckpoint(Checkpoint):
    """Makes up whatever tensor is asked for, in bfloat16."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = []
        self.tensors = {}
        self._noise = (0.02 * np.random.default_rng(0).standard_normal(_PERIOD)).astype(ml_dtypes.bfloat16)
        self.find("model.embed_tokens.weight", (1,))  # shows the format; the model names its real shape

    def find(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        offset = len(self.tensors)

        def read() -> StoredArray:
            if name.endswith("norm.weight"):
                return np.ones(shape, ml_dtypes.bfloat16)
            end = offset + math.prod(shape)
            if len(self._noise) < end:
                self._noise = np.tile(self._noise[:_PERIOD], end // _PERIOD + 1)
            return self._noise[offset:end].reshape(shape)

        self.tensors[name] = StoredTensor(shape, "BF16", read)
        return self.tensors[name]
