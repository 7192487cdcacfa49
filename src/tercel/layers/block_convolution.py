"""DFlash 2's convolutions along a block, around attention or an MLP. They are small, and have no kernel."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tercel.backends.base import Array, Tensor
from tercel.layers.weights import Weights


@dataclass(frozen=True, slots=True)
class BlockConvolutionConfig:
    hidden_size: int
    kernel_size: int
    group_size: int  # a weight is a constant plus a term that depends on the row; this many channels share that term


class BlockConvolution:
    """Filters a sublayer's input and its output. Both filters' weights depend on the input."""

    def __init__(self, weights: Weights, config: BlockConvolutionConfig, name: str, block_size: int) -> None:
        hidden = config.hidden_size
        taps = config.kernel_size
        groups = hidden // config.group_size
        self.backend = weights.backend
        self.block_shape = (block_size, groups, config.group_size)
        self.change_shape = (block_size, 2, taps, groups, 1)
        base = weights.floats(f"{name}.base_kernel", (2, taps, hidden))
        self.base = self.backend.make_array(base.astype(np.float32).reshape(2, taps, groups, config.group_size))
        self.projection = weights.matrix({f"{name}.kernel_projection": 2 * taps * groups}, hidden)

    def around(self, sublayer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        ops = self.backend
        changes = ops.as_array(ops.linear(x, self.projection)).reshape(-1, *self.change_shape)
        inner = sublayer(self._filter(x, self.base[0], changes[:, :, 0]))
        return self._filter(inner, self.base[1], changes[:, :, 1])

    def _filter(self, x: Tensor, base: Array, changes: Array) -> Tensor:
        """Tap t of a row reads the row t before it in its block, if there is one."""
        blocks = self.backend.as_array(x).reshape(-1, *self.block_shape)
        result = (base[0] + changes[:, :, 0]) * blocks
        for tap in range(1, len(base)):
            result[:, tap:] += (base[tap] + changes[:, tap:, tap]) * blocks[:, :-tap]
        return self.backend.from_array(result.reshape(x.shape[0], -1))
