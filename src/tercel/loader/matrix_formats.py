"""The format in which a backend holds each matrix of a checkpoint."""

import math

from tercel.backends.base import Backend, WeightFormat
from tercel.backends.coded import Coding
from tercel.backends.packing import MatrixFormat, PackingBackend
from tercel.core.errors import LoadError
from tercel.layers.dispatch import LOCAL, Dispatcher
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.experts import expert_index
from tercel.loader.quantization import FLOAT_FORMATS, format_of


def stored_format(checkpoint: Checkpoint) -> WeightFormat:
    """The float format of the checkpoint's largest matrix, which is the model's format unless a flag gives one."""
    tensors = checkpoint.tensors.values()
    floats = [tensor for tensor in tensors if tensor.dtype in FLOAT_FORMATS]
    if any(tensor.quantised for tensor in tensors):
        # A GGUF file keeps its small tensors in float32. Widening to that would take twice the memory.
        floats = [tensor for tensor in floats if tensor.dtype != "F32"]
        if not floats:
            return "bf16"
    if not floats:
        raise LoadError(f"{checkpoint.path} has no bf16, fp16 or fp32 weights")
    return FLOAT_FORMATS[max(floats, key=lambda tensor: math.prod(tensor.shape)).dtype]


class MatrixFormats:
    """Codes stay as they are, if the backend runs them. The model's format `fmt` applies to all other matrices."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend, fmt: WeightFormat) -> None:
        self._checkpoint = checkpoint
        self._backend = backend
        self._format = fmt
        has_codes = any(tensor.codes for tensor in checkpoint.tensors.values())
        self._keeps_codes = has_codes and isinstance(backend, PackingBackend)
        # Whoever quantised a file chose to leave these tensors in their type.
        self._keeps_floats = self._keeps_codes and fmt == stored_format(checkpoint)

    def of(self, name: str) -> MatrixFormat:
        tensor = self._checkpoint.tensors[name]
        return tensor.codes.coding if self._keeps_codes and tensor.codes else self.of_floats(name)

    def of_floats(self, name: str) -> WeightFormat:
        """The format of a matrix that is read as floats."""
        dtype = self._checkpoint.tensors[name].dtype
        if self._keeps_floats and dtype in FLOAT_FORMATS:
            return FLOAT_FORMATS[dtype]
        return format_of(name, self._checkpoint, self._format)

    def packed_size(self, name: str) -> int:
        outputs, inputs = self._checkpoint.tensors[name].shape
        fmt = self.of(name)
        if not isinstance(fmt, Coding):
            return self._backend.matrix_bytes(outputs, inputs, fmt)
        packing: PackingBackend = self._backend  # type: ignore[assignment]  # or `of` would give no coding
        return packing.matrix_bytes(outputs, inputs, fmt)


def packed_size(checkpoint: Checkpoint, backend: Backend, fmt: WeightFormat, dispatcher: Dispatcher = LOCAL) -> int:
    """The bytes that the checkpoint's matrices will take. Of the experts, only the dispatcher's own count."""
    formats = MatrixFormats(checkpoint, backend, fmt)
    indices = {name: expert_index(name) for name in checkpoint.tensors}
    total = max((index + 1 for index in indices.values() if index is not None), default=0)
    loaded = {None, *dispatcher.own_experts(total)}
    return sum(
        formats.packed_size(name)
        for name, tensor in checkpoint.tensors.items()
        if len(tensor.shape) == 2 and indices[name] in loaded
    )
