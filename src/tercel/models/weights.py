"""Where a model gets its parameters. Models name what they need; a source reads, checks and packs it."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from tercel.backends.base import Backend, Ints, Matrix, Norm, WeightFormat
from tercel.core.errors import LoadError
from tercel.models.checkpoint import Checkpoint

_FLOAT_FORMATS: dict[str, WeightFormat] = {"BF16": "bf16", "F16": "f16", "F32": "f32"}


class Weights(Protocol):
    """Names leave out the final `.weight` or `.bias`."""

    backend: Backend

    def matrix(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        rows: Ints | None = None,
    ) -> Matrix:
        """Stack the named projections, each with its number of outputs. `rows` keeps only those outputs."""

    def norm(self, name: str, size: int, eps: float) -> Norm: ...


def stored_format(checkpoint: Checkpoint) -> WeightFormat:
    """The float format of the checkpoint's largest matrix."""
    floats = [tensor for tensor in checkpoint.tensors.values() if tensor.dtype in _FLOAT_FORMATS]
    if not floats:
        raise LoadError(f"{checkpoint.folder} has no bf16, fp16 or fp32 weights")
    return _FLOAT_FORMATS[max(floats, key=lambda tensor: np.prod(tensor.shape)).dtype]


def packed_size(checkpoint: Checkpoint, backend: Backend, fmt: WeightFormat) -> int:
    shapes = [tensor.shape for tensor in checkpoint.tensors.values() if len(tensor.shape) == 2]
    return sum(backend.matrix_bytes(outputs, inputs, fmt) for outputs, inputs in shapes)


class CheckpointWeights:
    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        fmt: WeightFormat,
        on_read: Callable[[int], object] = lambda elements: None,
    ) -> None:
        self.checkpoint, self.backend, self.format = checkpoint, backend, fmt
        self._on_read = on_read
        self._unused = dict.fromkeys(checkpoint.tensors)
        self._digest = xxhash.xxh3_128(fmt.encode())

    def matrix(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        rows: Ints | None = None,
    ) -> Matrix:
        parts = [self.floats(f"{name}.weight", (size, inputs)) for name, size in outputs.items()]
        if rows is not None:
            parts = [part[rows] for part in parts]
        biases = [self.floats(f"{name}.bias", (size,)) for name, size in outputs.items() if bias]
        stacked_bias = np.concatenate(biases).astype(np.float32) if bias else None
        return self.backend.make_matrix(parts, self.format, bias=stacked_bias, gated=gated)

    def norm(self, name: str, size: int, eps: float) -> Norm:
        return self.backend.make_norm(self.floats(f"{name}.weight", (size,)).astype(np.float32), eps)

    def floats(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        dtype = self.checkpoint.find(name, shape).dtype
        if dtype not in _FLOAT_FORMATS:
            raise LoadError(f"the tensor {name} is {dtype}; only bf16, fp16 and fp32 checkpoints are supported")
        return self.array(name, shape)

    def array(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        array = self.checkpoint.find(name, shape).read()
        self._unused.pop(name, None)
        self._digest.update(array.view(np.uint8).data)
        self._on_read(array.size)
        return array

    def finish(self, *ignored_suffixes: str) -> str:
        """Return a digest of the weights. A tensor that nobody asked for means that we compute something else."""
        ignored = (*ignored_suffixes, "rotary_emb.inv_freq")
        if unknown := [name for name in self._unused if not name.endswith(ignored)]:
            more = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
            raise LoadError(f"{self.checkpoint.folder} has the unknown tensor {unknown[0]}{more}")
        return self._digest.hexdigest()
