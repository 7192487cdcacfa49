"""Where a model gets its parameters. Models name what they need; a source reads, checks and packs it."""

import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from tercel.backends.base import Backend, Ints, Matrix, Norm, PackingBackend, WeightFormat
from tercel.core.errors import LoadError
from tercel.layers.dispatch import Dispatcher, LocalDispatcher
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.expert_layouts import expert_name, expert_of, router_name
from tercel.loader.fp8 import FP8
from tercel.loader.packed_cache import PackedCache
from tercel.loader.quantization import FLOAT_FORMATS, format_of, input_gains

_WORTH_CACHING = 1 << 18  # elements; a smaller matrix is quantised as quickly as it is read


def stored_format(checkpoint: Checkpoint) -> WeightFormat:
    """The float format of the checkpoint's largest matrix."""
    floats = [tensor for tensor in checkpoint.tensors.values() if tensor.dtype in FLOAT_FORMATS]
    if not floats:
        raise LoadError(f"{checkpoint.folder} has no bf16, fp16 or fp32 weights")
    return FLOAT_FORMATS[max(floats, key=lambda tensor: math.prod(tensor.shape)).dtype]


def packed_size(
    checkpoint: Checkpoint, backend: Backend, fmt: WeightFormat, dispatcher: Dispatcher | None = None
) -> int:
    """With a dispatcher, only its own experts count."""
    experts = {name: expert[1] for name in checkpoint.tensors if (expert := expert_of(name))}
    own = (dispatcher or LocalDispatcher()).own_experts(max(experts.values()) + 1) if experts else ()
    return sum(
        backend.matrix_bytes(tensor.shape[0], tensor.shape[1], format_of(name, checkpoint, fmt))
        for name, tensor in checkpoint.tensors.items()
        if len(tensor.shape) == 2 and (name not in experts or experts[name] in own)
    )


class CheckpointWeights:
    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        fmt: WeightFormat,
        on_read: Callable[[int], object] = lambda elements: None,
        use_cache: bool = False,
        dispatcher: Dispatcher | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.origin = str(checkpoint.folder)
        self.backend = backend
        self.format = fmt
        self.dispatcher: Dispatcher = dispatcher or LocalDispatcher()
        self.expert_digests: dict[tuple[str, int], bytes] = {}  # by layer and index; ranks join theirs
        self._on_read = on_read
        self._unused = dict.fromkeys(checkpoint.tensors)
        self._digest = xxhash.xxh3_128(fmt.encode())
        self._cache = None
        if use_cache and fmt in ("int8", "int4") and isinstance(backend, PackingBackend):
            self._cache = PackedCache(checkpoint, fmt, f"{backend.packed_layout} {backend.instruction_set}")

    def matrix(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        rows: Ints | None = None,
    ) -> Matrix:
        matrix, digest = self._load(outputs, inputs, bias=bias, gated=gated, rows=rows)
        self._digest.update(digest)
        return matrix

    def router(self, layer: str, experts: int, hidden: int, fmt: WeightFormat | None = None) -> Matrix:
        name = f"{router_name(layer)}.weight"
        array = self.floats(name, (experts, hidden))
        return self.backend.make_matrix([array], fmt or format_of(name, self.checkpoint, self.format))

    def experts(
        self, layer: str, total: int, hidden: int, size: int, gated: bool = True
    ) -> list[tuple[Matrix, Matrix]]:
        own = self.dispatcher.own_experts(total)
        loaded = []
        if not own:
            raise LoadError(f"{self.checkpoint.folder} has {total} experts in a layer, which leaves none for this rank")
        for index in range(total):
            name = expert_name(layer, index)
            first = {f"{name}.gate_proj": size, f"{name}.up_proj": size}
            second = {f"{name}.down_proj": hidden}
            if index in own:
                gate_up, first_digest = self._load(first, hidden, gated=gated)
                down, second_digest = self._load(second, size)
                self.expert_digests[layer, index] = first_digest + second_digest
                loaded.append((gate_up, down))
            else:  # checked all the same, so that every rank refuses a damaged checkpoint
                self._use_matrices(first, hidden)
                self._use_matrices(second, size)
        return loaded

    def _load(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        rows: Ints | None = None,
    ) -> tuple[Matrix, bytes]:
        """The matrix, and the digest of the tensors in it."""
        shapes = self._use_matrices(outputs, inputs)
        biases = [self.floats(f"{name}.bias", (size,)) for name, size in outputs.items() if bias]
        biases = [part if rows is None else part[rows] for part in biases]
        options: dict[str, Any] = {"bias": np.concatenate(biases).astype(np.float32) if bias else None, "gated": gated}
        count = sum(outputs.values()) if rows is None else len(rows) * len(outputs)
        cache = self._cache if count * inputs >= _WORTH_CACHING else None
        fmt = format_of(next(iter(shapes)), self.checkpoint, self.format)
        key = repr((shapes, fmt, gated, None if rows is None else rows.tolist())).encode()
        packer = cast(PackingBackend, self.backend)
        if cache and (found := cache.read(key)):
            return packer.matrix_from_packed(found[0], count, inputs, fmt, **options), found[1]

        parts = [self._read_floats(name) for name in shapes]
        digest = b"".join(xxhash.xxh3_128_digest(part.view(np.uint8).data) for part in parts)
        digest = xxhash.xxh3_128_digest(digest)
        gains = input_gains(next(iter(outputs)), self.checkpoint, inputs) if fmt in ("int8", "int4") else None
        matrix = self.backend.make_matrix(
            [part if rows is None else part[rows] for part in parts], fmt, gains=gains, **options
        )
        if cache:
            cache.write(key, packer.packed_bytes(matrix), digest)
        return matrix, digest

    def norm(self, name: str, size: int, eps: float) -> Norm:
        return self.backend.make_norm(self.floats(f"{name}.weight", (size,)).astype(np.float32), eps)

    def floats(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        self._use(name, shape)
        array = self._read_floats(name)
        self._digest.update(array.tobytes())
        return array

    def array(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        self._use(name, shape)
        return self.checkpoint.tensors[name].read()

    def skip(self, *prefixes: str) -> None:
        """These tensors may be there, and are not needed."""
        self._unused = {name: None for name in self._unused if not name.startswith(prefixes)}

    def finish(self, *ignored_suffixes: str) -> str:
        """Return a digest of the weights. A tensor that nobody asked for means that we compute something else."""
        ignored = (*ignored_suffixes, "rotary_emb.inv_freq")
        if unknown := [name for name in self._unused if not name.endswith(ignored)]:
            more = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
            raise LoadError(f"{self.checkpoint.folder} has the unknown tensor {unknown[0]}{more}")
        digest = self._digest.copy()
        for expert in sorted(self.expert_digests):
            digest.update(self.expert_digests[expert])
        return digest.hexdigest()

    def _use_matrices(self, outputs: Mapping[str, int], inputs: int) -> dict[str, tuple[int, int]]:
        shapes = {f"{name}.weight": (size, inputs) for name, size in outputs.items()}
        for name, shape in shapes.items():
            self._use(name, shape)
        return shapes

    def _use(self, name: str, shape: tuple[int, ...]) -> None:
        self.checkpoint.find(name, shape)
        self._unused.pop(name, None)
        self._on_read(math.prod(shape))

    def _read_floats(self, name: str) -> NDArray[Any]:
        tensor = self.checkpoint.tensors[name]
        if tensor.dtype not in (*FLOAT_FORMATS, FP8):
            raise LoadError(f"the tensor {name} is {tensor.dtype}; only bf16, fp16, fp32 and block FP8 are supported")
        return tensor.read()
