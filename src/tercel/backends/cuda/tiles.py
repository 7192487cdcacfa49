"""Autotunes the tile of each matrix product: the fastest candidate that gives the same bits as the reference tile."""

import logging
from collections.abc import Hashable
from functools import partial

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from tercel.backends.cuda import products
from tercel.backends.cuda.device import Gpu
from tercel.backends.cuda.matrices import Matrix
from tercel.backends.cuda.products import Tile

logger = logging.getLogger("tercel")

REFERENCE = Tile(64, 16, 128, 4, 4)
GROUPED = Tile(64, 32, 128, 4, 4)
FLOAT32 = Tile(32, 32, 64, 4, 2)  # without tensor cores
_WIDE = (Tile(128, 128, 64, 8, 4), Tile(128, 256, 64, 8, 3), Tile(64, 128, 64, 4, 4))
# By the largest row count that they serve. With few rows, a tile should give enough programs and enough loads in flight
# to fill the memory bus. With many rows, it should reuse what it loads.
CANDIDATES = {
    16: (REFERENCE, Tile(64, 16, 256, 4, 5), Tile(32, 16, 256, 4, 4), Tile(16, 16, 256, 2, 5)),
    32: (Tile(64, 32, 128, 4, 4), Tile(32, 32, 256, 4, 5)),
    64: (Tile(64, 64, 128, 4, 3), Tile(64, 32, 128, 4, 8)),
    128: (Tile(64, 64, 128, 4, 6), Tile(64, 128, 64, 4, 4), Tile(128, 128, 64, 8, 4)),
    256: _WIDE,
    512: _WIDE,
    2048: _WIDE,
}
_PROBE_ROWS = 256  # enough outputs that a difference in the last bit shows, even after rounding to 16 bits


class TileChooser:
    """Tunes once for each form of matrix and each range of row counts.

    With `cublas`, cuBLAS competes too and speed alone decides, so a row's bits may depend on its batch.
    """

    def __init__(self, device: Gpu, cublas: bool = False) -> None:
        self._device = device
        self._cublas = cublas
        self._chosen: dict[Hashable, Tile | None] = {}
        self._warned = False

    def for_matrix(self, x: Tensor, matrix: Matrix) -> Tile | None:
        """Return the tile for this product, or None for cuBLAS."""
        if self._device.interpreted or x.dtype == torch.float32:
            return self.for_group(x)
        rows = next((most for most in CANDIDATES if len(x) <= most), max(CANDIDATES))
        key = (matrix.form, rows)
        if key not in self._chosen:
            self._chosen[key] = self.tune(matrix, rows, x.dtype)
        return self._chosen[key]

    def for_group(self, x: Tensor) -> Tile:
        """Return the tile for a grouped product. It is not tuned, since only the device knows each member's rows."""
        is_slow = x.dtype == torch.float32 and not self._device.interpreted
        return FLOAT32 if is_slow else GROUPED.within(self._device.shared_memory)

    def tune(self, matrix: Matrix, rows: int, operand: torch.dtype) -> Tile | None:
        """Return the fastest of the tiles that fit the chip and give the reference's bits."""
        device = self._device
        random = torch.Generator(device.place).manual_seed(0)
        probe = torch.randn(max(rows, _PROBE_ROWS), matrix.inputs, generator=random, device=device.place).to(operand)
        compared = partial(products.multiply, probe[:_PROBE_ROWS], matrix, None)
        reference = REFERENCE.within(device.shared_memory)
        expected = compared(reference)

        def is_usable(tile: Tile) -> bool:
            try:
                return torch.equal(compared(tile), expected) or self._cublas
            except OutOfResources:  # a tile's estimate leaves out the compiler's scratch
                return False

        fitted = [tile.within(device.shared_memory) for tile in CANDIDATES[rows]]
        tiles: list[Tile | None] = [tile for tile in fitted if is_usable(tile)]
        if self._cublas and matrix.scales is None:
            tiles.append(None)
        if not tiles:
            self._warn_of_slow_tile(rows)
            return reference
        timed = partial(products.multiply, probe[:rows], matrix, None)
        return min(tiles, key=lambda tile: device.cold_seconds(partial(timed, tile)))

    def _warn_of_slow_tile(self, rows: int) -> None:
        if not self._warned:
            logger.warning(
                "On this GPU, some products of %d rows are slow, since no tile of their size gives the same bits as "
                "decoding. --cuda-matmul fastest allows those tiles, and then speculation may change an answer",
                rows,
            )
        self._warned = True
