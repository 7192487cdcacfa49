"""The numerics fingerprint: engines with equal fingerprints give the same bits, and may share KV."""

import dataclasses
import json
import platform
from enum import Enum

import numpy as np
import xxhash

from tercel.backends.base import Backend, WeightFormat
from tercel.core.numerics import NUMERICS_HASH
from tercel.core.version import __version__
from tercel.models.config import ModelConfig


def numerics_fingerprint(weights_digest: str, config: ModelConfig, fmt: WeightFormat, backend: Backend) -> str:
    """Hash everything that can change a bit of the target's output, and nothing that belongs to one process."""
    causes = {
        "weights": weights_digest,  # this covers the quantiser's gains too
        "config": config,
        "format": fmt,
        "instruction set": backend.instruction_set,
        "kernels": backend.kernel_version,  # on the CPU, also the packed layout and the quantiser
        "python code": NUMERICS_HASH,  # also the quantiser's policy
        "release": __version__,
        # NumPy computes rotary frequencies, and the C library sines, cosines and exponentials.
        "numpy": np.__version__,
        "c library": (platform.system(), platform.machine(), platform.libc_ver()),
    }
    return xxhash.xxh3_64_hexdigest(json.dumps(causes, default=_as_json, sort_keys=True).encode())


def _as_json(value: object) -> object:
    """Turn a part of a config into JSON. An unknown type raises, since its `repr` may omit values or hold addresses."""
    kind = type(value).__qualname__
    if dataclasses.is_dataclass(value):
        return {kind: {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}}
    if isinstance(value, Enum):
        return {kind: value.name}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a model's config holds a {kind}, which the fingerprint cannot describe")
