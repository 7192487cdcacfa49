"""What the readers share for checking the tensors (codes, scales, zero points) that together store one matrix."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Annotated, TypeAlias

import numpy as np
from msgspec import Meta

from tercel.backends.base import StoredArray
from tercel.core.errors import LoadError
from tercel.loader.tensor_names import pop_tensor
from tercel.models.tensors import StoredTensor, Tensors

Size: TypeAlias = Annotated[int, Meta(ge=1, le=1 << 30)]
GroupSize: TypeAlias = Annotated[int, Meta(ge=-1, le=1 << 30)]  # -1 stands for a whole row
Shape: TypeAlias = tuple[int, ...]
Block: TypeAlias = tuple[int, int]  # the rows and the columns that share a scale

WHOLE = 1 << 40  # as a side of a block: all the rows, or all the columns
MOST_SCHEMES = 256  # the most distinct schemes in a config, since each is tried on every matrix
FLOATS = ("F16", "BF16", "F32")


@dataclass(frozen=True, slots=True)
class Part:
    """A tensor, with the name that errors give it."""

    name: str
    tensor: StoredTensor

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    def shaped(self, *shapes: Shape) -> "Part":
        """Refuse any shape but these."""
        if self.shape not in shapes:
            expected = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            raise self.error(f"has shape {list(self.shape)}, not {expected}")
        return self

    def sides(self, *ranks: int) -> Shape:
        """The shape, which must have one of these numbers of dimensions."""
        if len(self.shape) not in ranks:
            raise self.error(f"has shape {list(self.shape)}, not {' or '.join(map(str, ranks))} dimensions")
        return self.shape

    def read(self) -> StoredArray:
        return self.tensor.read()

    def read_finite(self) -> StoredArray:
        values = self.read()
        if not np.isfinite(values.astype(np.float32)).all():
            raise self.error("is damaged: it has a value that is not finite")
        return values

    def read_rows(self, index: int, rows: slice = slice(None)) -> StoredArray:
        """Rows of one matrix in a stack, without the rest of the stack."""
        assert self.tensor.read_slice
        return self.tensor.read_slice((index, rows))

    def error(self, fault: str) -> LoadError:
        return LoadError(f"the tensor {self.name} {fault}")


def take(tensors: Tensors, name: str, dtypes: Collection[str]) -> Part:
    """Take a tensor out of `tensors`. It must be there, and have one of these types."""
    part = Part(name, pop_tensor(tensors, name))
    if part.tensor.dtype not in dtypes:
        raise part.error(f"is {part.tensor.dtype}, not {' or '.join(dtypes)}")
    return part


def take_optional(tensors: Tensors, name: str, dtypes: Collection[str]) -> Part | None:
    return take(tensors, name, dtypes) if name in tensors else None


def put(tensors: Tensors, name: str, matrix: StoredTensor) -> None:
    if name in tensors:
        raise LoadError(f"the tensor {name} is stored both quantised and plain")
    tensors[name] = matrix


def pieces(length: int, step: int) -> int:
    """How many steps cover a length. The last may be partial."""
    return -(-length // step)


def grid(matrix: Shape, block: Block) -> Block:
    """The number of blocks down and across a matrix."""
    return pieces(matrix[0], block[0]), pieces(matrix[1], block[1])


def scale_shapes(shape: Shape, block: Block) -> list[Shape]:
    """The shapes in which tools store the scales of a matrix, or of a stack of matrices."""
    stack = shape[:-2]
    down, across = grid(shape[-2:], block)
    shapes = [(*stack, down, across)]
    if across == 1 and block[1] == WHOLE:
        shapes.append((*stack, down))
    if down == across == 1:
        shapes.append(stack)
    return shapes


def find_block(scales: Part, shape: Shape, blocks: Iterable[Block]) -> Block:
    """Find the block size of a tensor from the shape of its scales, among the `blocks` that the config names."""
    shapes = {block: scale_shapes(shape, block) for block in blocks}
    scales.shaped(*(form for forms in shapes.values() for form in forms))
    rows, columns = shape[-2:]
    first, *others = {
        (min(block[0], rows), min(block[1], columns)) for block in shapes if scales.shape in shapes[block]
    }
    if others:
        raise scales.error("fits several of the config's group or block sizes, so its own is not known")
    return first
