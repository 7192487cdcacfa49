"""The format in which a backend holds each matrix of a checkpoint."""

import math
from collections import Counter

from tercel.backends.base import Backend, WeightFormat
from tercel.backends.coded import Coding
from tercel.backends.packing import CodedBackend, MatrixFormat, PackingBackend
from tercel.core.errors import LoadError
from tercel.layers.dispatch import LOCAL, Dispatcher
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.experts import ROUTER_SUFFIX, expert_index
from tercel.loader.quantization import FLOAT_FORMATS, LATENT_UP_SUFFIX, format_of, int4_formats
from tercel.loader.source import is_gguf

_ALWAYS_WIDENED = (ROUTER_SUFFIX, LATENT_UP_SUFFIX)  # their layers read them as floats


def stored_format(checkpoint: Checkpoint) -> WeightFormat:
    """The float format of the checkpoint's largest matrix, which is the model's format unless a flag gives one."""
    tensors = checkpoint.tensors.values()
    floats = [tensor for tensor in tensors if tensor.dtype in FLOAT_FORMATS]
    if any(tensor.quantised for tensor in tensors):
        # A GGUF file keeps its small tensors in float32. Widening to that would take twice the memory.
        if is_gguf(checkpoint.path):
            floats = [tensor for tensor in floats if tensor.dtype != "F32"]
        if not floats:
            return "bf16"
    if not floats:
        raise LoadError(f"{checkpoint.path} has no bf16, fp16 or fp32 weights")
    return FLOAT_FORMATS[max(floats, key=lambda tensor: math.prod(tensor.shape)).dtype]


class MatrixFormats:
    """Gives each matrix its format.

    A quantised matrix keeps its codes if the backend can run them. The others take the model's format `fmt`, except
    that the floats beside such codes keep their stored type, unless a flag (`from_flag`) or `fmt` asks for another.
    """

    def __init__(self, checkpoint: Checkpoint, backend: Backend, fmt: WeightFormat, from_flag: bool = False) -> None:
        self._checkpoint = checkpoint
        self._backend = backend
        self.model_format = fmt
        has_codes = any(tensor.codes for tensor in checkpoint.tensors.values())
        self._keeps_codes = has_codes and isinstance(backend, CodedBackend)
        # The checkpoint's quantiser left these tensors in their float type on purpose.
        self._keeps_floats = self._keeps_codes and not from_flag and fmt == stored_format(checkpoint)
        # Planned on the whole checkpoint, so that all ranks agree. A backend that cannot pack refuses int4 itself.
        self._planned = int4_formats(checkpoint.whole) if fmt == "int4" and isinstance(backend, PackingBackend) else {}

    def of(self, name: str) -> MatrixFormat:
        tensor = self._checkpoint.tensors[name]
        return tensor.codes.coding if self._keeps_codes and tensor.codes else self.of_floats(name)

    def of_floats(self, name: str) -> WeightFormat:
        """The format of a matrix that is read as floats."""
        dtype = self._checkpoint.tensors[name].dtype
        if self._keeps_floats and dtype in FLOAT_FORMATS:
            return FLOAT_FORMATS[dtype]
        planned = self._planned.get(self._checkpoint.whole_name(name))
        return planned or format_of(name, self._checkpoint, self.model_format)

    def describe(self) -> str:
        """The formats that hold at least 1% of the matrices' weights, largest first, such as "Q4_K + Q6_K"."""
        weights: Counter[str] = Counter()
        for name, tensor in self._checkpoint.tensors.items():
            if len(tensor.shape) == 2:
                fmt = self.of(name)
                weights[tensor.dtype if isinstance(fmt, Coding) else fmt] += math.prod(tensor.shape)
        return " + ".join(name for name, count in weights.most_common() if 100 * count >= weights.total())

    def packed_size(self, name: str) -> int:
        outputs, inputs = self._checkpoint.tensors[name].shape
        fmt = self.of_floats(name) if name.endswith(_ALWAYS_WIDENED) else self.of(name)
        if not isinstance(fmt, Coding):
            return self._backend.matrix_bytes(outputs, inputs, fmt)
        coded: CodedBackend = self._backend  # type: ignore[assignment]  # `of` gives a coding only for such a backend
        return coded.matrix_bytes(outputs, inputs, fmt)


def packed_size(
    checkpoint: Checkpoint, backend: Backend, fmt: WeightFormat, dispatcher: Dispatcher = LOCAL, from_flag: bool = False
) -> int:
    """The bytes that the checkpoint's matrices will take. Of the experts, only the dispatcher's own count."""
    formats = MatrixFormats(checkpoint, backend, fmt, from_flag)
    indices = {name: expert_index(name) for name in checkpoint.tensors}
    total = max((index + 1 for index in indices.values() if index is not None), default=0)
    loaded = {None, *dispatcher.own_experts(total)}
    return sum(
        formats.packed_size(name)
        for name, tensor in checkpoint.tensors.items()
        if len(tensor.shape) == 2 and indices[name] in loaded
    )
