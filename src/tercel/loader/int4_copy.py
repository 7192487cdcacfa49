"""An int4 copy of the target, which serves as its draft model."""

import math
from collections.abc import Callable

from tercel.backends import create_backend
from tercel.backends.base import Backend
from tercel.core.config import EngineConfig
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.matrices import MatrixMaker
from tercel.loader.matrix_formats import MatrixFormats, packed_size
from tercel.loader.quantization import FLOAT_FORMATS
from tercel.loader.target import TargetSource
from tercel.loader.weights import CheckpointWeights
from tercel.models.causal_lm import CausalLM

# A copy saves only the time of reading weights. In a smaller model, the rest of a pass outweighs that.
_LEAST_WEIGHT_BYTES = 2 * 10**9


def copy_can_pay(target: TargetSource) -> bool:
    """Whether an int4 copy could speed the target up. That takes a large, dense, unquantised model without recurrence.

    With experts, each verified row reads more weights. The copy drafts in the target's KV slots, and a recurrent state
    has no such slots.
    """
    quantised = any(tensor.quantised for tensor in target.checkpoint.tensors.values())
    return (
        target.format in FLOAT_FORMATS.values()
        and not quantised
        and target.weight_bytes >= _LEAST_WEIGHT_BYTES
        and target.model_config.active_share == 1
        and not any(group.recurrent for group in target.cache_groups)
    )


class Int4Copy:
    """Sizes the copy, and later makes it. It shares the packed cache with `--quantization int4`."""

    def __init__(self, config: EngineConfig, target: TargetSource, backend: Backend) -> None:
        self._checkpoint = target.checkpoint
        self._model_config = target.model_config
        self._backend = backend
        self._use_cache = not config.disable_weight_cache
        self.weight_bytes = packed_size(target.checkpoint, backend, "int4")
        # Packing holds a whole tensor in memory. The largest ones load first, while little of the copy exists yet.
        tensors = target.checkpoint.tensors.values()
        largest = max(math.prod(tensor.shape) * (4 if tensor.dtype == "F32" else 2) for tensor in tensors)
        self.peak_bytes = max(self.weight_bytes, 2 * largest)

    def make(self, before_quantising: Callable[[], None]) -> CausalLM:
        """Make the copy, on any thread. `before_quantising` is as in `MatrixMaker`."""
        weights = _SideWeights(self._checkpoint, self._backend, self._use_cache, before_quantising)
        return CausalLM(weights, self._model_config)


class _SideWeights(CheckpointWeights):
    """Packs on a backend of its own. A backend runs one call at a time, so packing would otherwise stall steps."""

    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, use_cache: bool, before_quantising: Callable[[], None]
    ) -> None:
        super().__init__(checkpoint, backend, "int4")
        packer = create_backend("cpu", backend.threads)
        formats = MatrixFormats(checkpoint, packer, "int4")
        self._matrices = MatrixMaker(checkpoint, packer, formats, use_cache, before_quantising)
