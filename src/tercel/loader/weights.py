"""The `Weights` of a checkpoint: it reads, checks, quantises and packs what layers ask for."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import xxhash

from tercel.backends.base import (
    Backend,
    Floats,
    Ints,
    Matrix,
    Norm,
    PackingBackend,
    StoredArray,
    WeightFormat,
)
from tercel.core.errors import LoadError
from tercel.layers.dispatch import LOCAL, Dispatcher
from tercel.layers.sharding import WHOLE, Sharding
from tercel.layers.weights import ExpertMatrices
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.experts import expert_index
from tercel.loader.packed_cache import PackedCache, PackedMatrix
from tercel.loader.quantization import FLOAT_FORMATS, INTEGER_FORMATS, format_of, input_gains

_WORTH_CACHING = 1 << 18  # elements; a smaller matrix is quantised as quickly as it is read


def stored_format(checkpoint: Checkpoint) -> WeightFormat:
    """The float format of the checkpoint's largest matrix."""
    floats = [tensor for tensor in checkpoint.tensors.values() if tensor.dtype in FLOAT_FORMATS]
    if not floats:
        raise LoadError(f"{checkpoint.folder} has no bf16, fp16 or fp32 weights")
    return FLOAT_FORMATS[max(floats, key=lambda tensor: math.prod(tensor.shape)).dtype]


def packed_size(checkpoint: Checkpoint, backend: Backend, fmt: WeightFormat, dispatcher: Dispatcher = LOCAL) -> int:
    """The bytes that the checkpoint's matrices will take. Of the experts, only the dispatcher's own count."""
    indices = {name: expert_index(name) for name in checkpoint.tensors}
    total = max((index + 1 for index in indices.values() if index is not None), default=0)
    loaded = {None, *dispatcher.own_experts(total)}
    return sum(
        backend.matrix_bytes(tensor.shape[0], tensor.shape[1], format_of(name, checkpoint, fmt))
        for name, tensor in checkpoint.tensors.items()
        if len(tensor.shape) == 2 and indices[name] in loaded
    )


class CheckpointWeights:
    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        fmt: WeightFormat,
        on_read: Callable[[int], object] = lambda elements: None,
        use_cache: bool = False,
        dispatcher: Dispatcher = LOCAL,
        sharding: Sharding = WHOLE,
    ) -> None:
        self.checkpoint = checkpoint
        self.origin = str(checkpoint.folder)
        self.backend = backend
        self.format = fmt
        self.dispatcher = dispatcher
        self.sharding = sharding
        self.expert_digests: dict[tuple[str, int], bytes] = {}  # by MLP and index; ranks join theirs
        self._on_read = on_read
        self._unused = dict.fromkeys(checkpoint.tensors)
        self._digest = xxhash.xxh3_128(fmt.encode())
        self._cache = None
        # Dummy weights have no files, and would only overwrite what is cached of the real ones.
        if use_cache and checkpoint.files and fmt in INTEGER_FORMATS and isinstance(backend, PackingBackend):
            self._cache = PackedCache(checkpoint, fmt, f"{backend.packed_layout} {backend.instruction_set}")

    def matrix(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        rows: Ints | None = None,
        after_norm: str | None = None,
    ) -> Matrix:
        matrix, digest = self._load(outputs, inputs, bias=bias, gated=gated, rows=rows, after_norm=after_norm)
        self._digest.update(digest)
        return matrix

    def norm(self, name: str, size: int, eps: float) -> Norm:
        return self.backend.make_norm(self.floats(f"{name}.weight", (size,)).astype(np.float32), eps)

    def router(self, mlp: str, experts: int, hidden: int, fmt: WeightFormat | None = None) -> Matrix:
        name = f"{mlp}.gate.weight"
        array = self.floats(name, (experts, hidden))
        return self.backend.make_matrix([array], fmt or format_of(name, self.checkpoint, self.format))

    def experts(self, mlp: str, total: int, hidden: int, size: int, gated: bool) -> list[ExpertMatrices]:
        own = self.dispatcher.own_experts(total)
        if not own:
            raise LoadError(f"{self.origin} has {total} experts in a layer, which leaves none for this rank")
        loaded = []
        for index in range(total):
            name = f"{mlp}.experts.{index}"
            gate_up_outputs = {f"{name}.gate_proj": size, f"{name}.up_proj": size}
            down_outputs = {f"{name}.down_proj": hidden}
            if index in own:
                gate_up, gate_up_digest = self._load(gate_up_outputs, hidden, gated=gated)
                down, down_digest = self._load(down_outputs, size)
                self.expert_digests[mlp, index] = gate_up_digest + down_digest
                loaded.append(ExpertMatrices(gate_up, down))
            else:  # checked all the same, so that every rank refuses a damaged checkpoint
                self._use_matrices(gate_up_outputs, hidden)
                self._use_matrices(down_outputs, size)
        return loaded

    def floats(self, name: str, shape: tuple[int, ...]) -> StoredArray:
        self._use(name, shape)
        array = self._read_floats(name)
        self._digest.update(array.tobytes())
        return array

    def array(self, name: str, shape: tuple[int, ...]) -> StoredArray:
        self._use(name, shape)
        return self.checkpoint.tensors[name].read()

    def skip(self, *prefixes: str) -> None:
        self._unused = {name: None for name in self._unused if not name.startswith(prefixes)}

    def finish(self, *ignored_suffixes: str) -> str:
        """Return a digest of the weights. Refuse a tensor that no layer asked for, since it would be left out."""
        ignored = (*ignored_suffixes, "rotary_emb.inv_freq")
        unknown = [name for name in self._unused if not name.endswith(ignored)]
        if unknown:
            more = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
            raise LoadError(f"{self.origin} has the unknown tensor {unknown[0]}{more}")
        digest = self._digest.copy()
        for expert in sorted(self.expert_digests):
            digest.update(self.expert_digests[expert])
        return digest.hexdigest()

    def _load(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        rows: Ints | None = None,
        after_norm: str | None = None,
    ) -> tuple[Matrix, bytes]:
        """Make a matrix, or take it from the cache. Returns it with the digest of its tensors and its gains."""
        backend = self.backend
        shapes = self._use_matrices(outputs, inputs)
        biases = self._read_biases(outputs, rows) if bias else None
        fmt = format_of(next(iter(shapes)), self.checkpoint, self.format)
        gains = input_gains(after_norm, self.checkpoint, inputs) if after_norm and fmt in INTEGER_FORMATS else None
        # NumPy picks its power routine by the CPU's features, so equal tensors can give other gains elsewhere.
        gains_digest = b"" if gains is None else xxhash.xxh3_128_digest(gains.tobytes())

        def make() -> tuple[Matrix, bytes]:
            parts = [self._read_floats(name) for name in shapes]
            digests = b"".join(xxhash.xxh3_128_digest(part.view(np.uint8).data) for part in parts)
            picked = [part if rows is None else part[rows] for part in parts]
            matrix = backend.make_matrix(picked, fmt, bias=biases, gated=gated, gains=gains)
            return matrix, xxhash.xxh3_128_digest(digests)

        count = sum(outputs.values()) if rows is None else len(rows) * len(outputs)
        if self._cache is None or count * inputs < _WORTH_CACHING:
            matrix, digest = make()
            return matrix, digest + gains_digest
        assert isinstance(backend, PackingBackend)
        key = repr((shapes, fmt, gated, None if rows is None else rows.tolist())).encode()
        found = self._cache.read(key, gains)
        if found:
            matrix = backend.matrix_from_packed(found.packed, count, inputs, fmt, bias=biases, gated=gated)
            return matrix, found.digest + gains_digest
        matrix, digest = make()
        self._cache.write(key, gains, PackedMatrix(backend.packed_bytes(matrix), digest))
        return matrix, digest + gains_digest

    def _use_matrices(self, outputs: Mapping[str, int], inputs: int) -> dict[str, tuple[int, int]]:
        shapes = {f"{name}.weight": (size, inputs) for name, size in outputs.items()}
        for name, shape in shapes.items():
            self._use(name, shape)
        return shapes

    def _use(self, name: str, shape: tuple[int, ...]) -> None:
        """Check a tensor's shape, and count the tensor as used."""
        self.checkpoint.find(name, shape)
        self._unused.pop(name, None)
        self._on_read(math.prod(shape))

    def _read_biases(self, outputs: Mapping[str, int], rows: Ints | None) -> Floats:
        parts = [self.floats(f"{name}.bias", (size,)) for name, size in outputs.items()]
        return np.concatenate([part if rows is None else part[rows] for part in parts]).astype(np.float32)

    def _read_floats(self, name: str) -> StoredArray:
        tensor = self.checkpoint.tensors[name]
        if tensor.dtype not in FLOAT_FORMATS and not tensor.quantised:
            raise LoadError(f"the tensor {name} is {tensor.dtype}; weights must be bf16, fp16, fp32 or quantised")
        return tensor.read()
