"""`--load-format dummy`: random weights in place of a checkpoint's, for measuring what a model of some shape costs."""

import math
import zlib
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

from tercel.backends import create_backend
from tercel.backends.base import Matrix, StoredArray
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.matrices import Stack
from tercel.loader.nextn import nextn_config
from tercel.loader.source import read_settings
from tercel.loader.weights import CheckpointWeights
from tercel.models.causal_lm import CausalLM
from tercel.models.config import ModelConfig
from tercel.models.eagle import Vocabulary
from tercel.models.nextn import NextnHead
from tercel.models.tensors import StoredTensor

_PERIOD = 1_000_003  # a prime, so that no two rows of a matrix are equal
_SPREAD = 0.02
# The keys with which a config counts its NEXTN layers.
_NEXTN_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def dummy_checkpoints(folder: Path, config: ModelConfig) -> tuple[Checkpoint, Checkpoint | None]:
    """Make up the target's tensors, and those of its NEXTN layer if config.json counts one."""
    values = RandomValues()
    target = _Listing(folder, values)
    model = CausalLM(target, config)
    settings = read_settings(folder)
    settings |= settings.get("text_config") or {}
    if config.nextn_layer is None or not any(settings.get(key) for key in _NEXTN_COUNTS):
        return target.checkpoint, None
    layer = _Listing(folder, values)
    NextnHead(layer, nextn_config(config), Vocabulary(model.embedding, model.head), config.nextn_names)
    return target.checkpoint, layer.checkpoint


class RandomValues:
    """Random bfloat16 weights, seeded by the tensor's name, that keep every activation finite and of ordinary size."""

    def __init__(self) -> None:
        self._noise = (_SPREAD * np.random.default_rng(0).standard_normal(_PERIOD)).astype(ml_dtypes.bfloat16)

    def tensor(self, name: str, shape: tuple[int, ...]) -> StoredArray:
        if name.endswith(".A_log"):
            values = np.log(np.linspace(1, 16, shape[0]))
        elif name.endswith(".dt_bias"):  # with A_log, this gives states a memory of 1 to 1,000 tokens
            values = np.log(np.expm1(np.geomspace(0.001, 0.1, shape[0])))
        elif name.endswith(".conv1d.weight"):
            values = self._random(name, shape).astype(np.float64) / (_SPREAD * math.sqrt(shape[-1]))
        elif len(shape) == 1 and not name.endswith("bias"):  # a norm or a scale
            values = np.ones(shape)
        else:
            return self._random(name, shape)
        return np.asarray(values, ml_dtypes.bfloat16)

    def _random(self, name: str, shape: tuple[int, ...]) -> StoredArray:
        """A view of the noise, since drawing billions of numbers would take longer than packing them."""
        start = zlib.crc32(name.encode()) % _PERIOD
        end = start + math.prod(shape)
        if len(self._noise) < end:
            self._noise = np.tile(self._noise[:_PERIOD], end // _PERIOD + 1)
        return self._noise[start:end].reshape(shape)


class _DummyCheckpoint(Checkpoint):
    """Has whatever tensor is asked for, and lists it from then on."""

    def __init__(self, folder: Path, values: RandomValues) -> None:
        self.path = folder
        self.files = []
        self.tensors = {}
        self._values = values

    def find(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        return self.tensors.setdefault(name, StoredTensor(shape, "BF16", partial(self._values.tensor, name, shape)))


class _Listing(CheckpointWeights):
    """Collects the tensors that a model asks for, but packs no matrix, so that their size is known before loading."""

    def __init__(self, folder: Path, values: RandomValues) -> None:
        super().__init__(_DummyCheckpoint(folder, values), create_backend("cpu", threads=1), "bf16")
        self._placeholder = self.backend.make_matrix([np.zeros((1, 1), np.float32)], "bf16")

    def _make(self, stack: Stack) -> tuple[Matrix, bytes]:
        return self._placeholder, b""
