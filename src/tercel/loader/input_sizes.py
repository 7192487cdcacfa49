"""Estimates how large each input of a matrix is, from the weights alone, so that int4 can favour the large inputs.

Only sums, products, quotients and square roots are used. NumPy rounds these alike on every CPU, unlike its powers and
its matrix products.
"""

import re
from collections.abc import Iterator

import numpy as np

from tercel.backends.base import Floats
from tercel.loader.checkpoint import Checkpoint

_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_MIXER_OUTPUTS = ("self_attn.o_proj", "linear_attn.out_proj")
_ORDINARY_NEURON = 2  # times the median of |gate row| * |up row|; a massive activation's neuron is at 14 to 60
_ROWS_AT_ONCE = 64  # so that their float32 copy stays in the CPU's cache


class InputSizes:
    """Gives the `gains` of `Backend.make_matrix`, where 1 is an ordinary input."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._written: dict[str, Floats] = {}  # each row's sum of squares, for each mixer's output projection

    def of(self, name: str, after_norm: str | None) -> Floats | None:
        """The sizes of the inputs of a matrix that is about to load, or None if the weights do not tell them."""
        module, _, projection = name.removesuffix(".weight").rpartition(".")
        layer = _LAYER.match(name)
        with np.errstate(all="ignore"):  # the quantiser ignores a size that is not a number
            if projection == "down_proj":
                return self._of_neurons(module)
            if layer and (after_norm or projection == "gate_proj"):
                mixers_before = int(layer[1]) + (projection == "gate_proj")
                return self._of_stream(self._checkpoint.tensors[name].shape[1], mixers_before, after_norm)
        return None

    def _of_stream(self, width: int, mixers_before: int, norm: str | None) -> Floats:
        """Estimate the size of each channel of the residual stream, after `norm` if there is one.

        A few channels are far larger than the rest. They show as large rows in the earlier mixers' output projections.
        """
        names = [f"model.layers.{layer}.{output}.weight" for layer in range(mixers_before) for output in _MIXER_OUTPUTS]
        written = [self._written_by(name) for name in names if name in self._checkpoint.tensors]
        sizes = _relative(np.sum(written, axis=0)) if written else np.ones(width, np.float32)
        if norm:  # the square root, since a large norm weight often makes up for a small input
            weights = self._checkpoint.find(f"{norm}.weight", (width,)).read().astype(np.float32)
            sizes = sizes * np.sqrt(_relative(np.abs(weights)))
        return np.maximum(sizes, 1)  # an input that is wrongly taken for small does much harm

    def _written_by(self, name: str) -> Floats:
        if name not in self._written:
            self._written[name] = _relative(self._row_energies(name))
        return self._written[name]

    def _of_neurons(self, mlp: str) -> Floats:
        """Estimate the size of each input of an MLP's down projection.

        A few neurons fire thousands of times as strongly as the rest, at the attention sink. They have large rows in
        both the gate and the up projection. Apart from that, a small column of the down projection is taken to mean a
        large input, as the quantiser assumes when it has no gains.
        """
        gate, up = (np.sqrt(self._row_energies(f"{mlp}.{part}_proj.weight")) for part in ("gate", "up"))
        excess = np.maximum(_relative(gate * up) / _ORDINARY_NEURON, 1)
        columns = np.zeros_like(excess)
        for squares in self._squares(f"{mlp}.down_proj.weight"):
            squares /= np.maximum(squares.sum(axis=1, keepdims=True), np.finfo(np.float32).tiny)
            columns += squares.sum(axis=0)
        sizes: Floats = excess / np.sqrt(columns / columns.mean())
        return sizes

    def _row_energies(self, name: str) -> Floats:
        return np.concatenate([squares.sum(axis=1) for squares in self._squares(name)])

    def _squares(self, name: str) -> Iterator[Floats]:
        matrix = self._checkpoint.tensors[name].read()
        for start in range(0, len(matrix), _ROWS_AT_ONCE):
            rows = matrix[start : start + _ROWS_AT_ONCE].astype(np.float32)
            yield np.square(rows, out=rows)


def _relative(values: Floats) -> Floats:
    return np.asarray(values / (np.median(values) or 1), np.float32)
