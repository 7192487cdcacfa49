"""The `Weights` of a checkpoint: it reads, checks, quantises and packs what layers ask for."""

import logging
import math
from collections.abc import Callable, Mapping

import numpy as np
import xxhash

from tercel.backends.base import Backend, Floats, Ints, Matrix, Norm, StoredArray, WeightFormat
from tercel.core.errors import LoadError
from tercel.layers.dispatch import LOCAL, Dispatcher
from tercel.layers.sharding import WHOLE, Sharding
from tercel.layers.weights import ExpertMatrices
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.matrices import MatrixMaker, Projection, Stack
from tercel.loader.matrix_formats import MatrixFormats
from tercel.loader.quantised.methods import is_empty_bias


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
        from_flag: bool = False,
    ) -> None:
        self.checkpoint = checkpoint
        self.origin = str(checkpoint.path)
        self.backend = backend
        self.format = fmt
        self.dispatcher = dispatcher
        self.sharding = sharding
        self.expert_digests: dict[tuple[str, int], bytes] = {}  # by MLP and expert; ranks exchange these
        self._on_read = on_read
        self._unused = dict.fromkeys(checkpoint.tensors)
        self._digest = xxhash.xxh3_128(fmt.encode())
        self._matrices = MatrixMaker(checkpoint, backend, MatrixFormats(checkpoint, backend, fmt, from_flag), use_cache)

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
        return self.backend.make_matrix([array], fmt or self._matrices.formats.of_floats(name))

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
        array = self._matrices.read_floats(name)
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
        unknown = [name for name in unknown if not is_empty_bias(name, self.checkpoint.tensors)]
        if unknown:
            more = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
            raise LoadError(f"{self.origin} has the unknown tensor {unknown[0]}{more}")
        self._report_widening()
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
        self._use_matrices(outputs, inputs)
        projections = [
            Projection(f"{name}.weight", self._read_bias(name, size, rows) if bias else None)
            for name, size in outputs.items()
        ]
        return self._make(Stack(projections, gated, rows, after_norm))

    def _make(self, stack: Stack) -> tuple[Matrix, bytes]:
        """Overridden for dummy weights, whose tensors are listed before anything is packed."""
        return self._matrices.make(stack)

    def _use_matrices(self, outputs: Mapping[str, int], inputs: int) -> None:
        for name, size in outputs.items():
            self._use(f"{name}.weight", (size, inputs))

    def _use(self, name: str, shape: tuple[int, ...]) -> None:
        """Check a tensor's shape, and count the tensor as used."""
        self.checkpoint.find(name, shape)
        self._unused.pop(name, None)
        self._on_read(math.prod(shape))

    def _read_bias(self, name: str, size: int, rows: Ints | None) -> Floats:
        bias = self.floats(f"{name}.bias", (size,))
        return (bias if rows is None else bias[rows]).astype(np.float32)

    def _report_widening(self) -> None:
        widened = self._matrices.widened
        if widened:
            logging.getLogger("tercel").warning(
                "%s: %d tensors in %s cannot run as they are stored, and are converted to %s",
                self.origin,
                len(widened),
                ", ".join(sorted(set(widened.values()))),
                self.format,
            )
