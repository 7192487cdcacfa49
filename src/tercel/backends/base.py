"""The contract between models and kernels.

Operations never change their inputs and accept zero rows. On the `cpu` backend a row's result is the same bits
whatever the other rows, the thread count, the page size, and whether it is a run token or a tree node.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from tercel.core.step import ModelInput, Step
from tercel.core.tensor import IndexList as IndexList
from tercel.core.tensor import Indices as Indices
from tercel.core.tensor import Tensor as Tensor

Floats: TypeAlias = NDArray[np.float32]
Halves: TypeAlias = NDArray[np.uint16]  # the bits of float16 values
Ints: TypeAlias = NDArray[np.int32]
StoredArray: TypeAlias = NDArray[np.generic]  # as a checkpoint holds it; NumPy has no type for bfloat16
# A NumPy array, or a torch tensor on the backend's device. Use only what both have: arithmetic, indexing, `reshape`,
# `ravel` and `sum`. It serves computations that are too small to need a kernel, but that a CUDA graph must capture.
Array: TypeAlias = Any
FloatFormat: TypeAlias = Literal["bf16", "f16", "f32"]
WeightFormat: TypeAlias = Literal[FloatFormat, "int8", "int6", "int5", "int4"]

KV_BYTES = 2  # keys and values are kept as float16, clamped to its range
MAX_HEAD_DIM = 576


class Matrix:
    """Weights in a backend's own layout. Like every handle, it means something only to the backend that made it."""

    __slots__ = ()


class MatrixGroup:
    """Matrices of one shape, such as experts. `grouped_linear` multiplies each row by one of them."""

    __slots__ = ()


class Norm:
    """The weights and the epsilon of an RMS norm."""

    __slots__ = ()


class Attention:
    """One attention layer, made from an `AttentionSpec`."""

    __slots__ = ()


class KVStore:
    """The keys and values of one cache group."""

    __slots__ = ()


class Batch:
    """The slots, positions and ancestry of a step's rows in one `KVStore`."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """The settings of one attention layer.

    With n rotary frequencies, dimensions i and i + n form a pair, which rotates by float32(position) * frequencies[i].
    """

    layer: int  # in the KV store
    heads: int
    kv_heads: int
    head_dim: int
    frequencies: Floats  # at most head_dim / 2 of them; with fewer, a head's last dimensions do not rotate
    rotary_scale: float = 1.0  # multiplies the cosines and sines
    window: int | None = None  # a row sees this many positions, its own included
    query_norm: Norm | None = None  # per head, before the rotation
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    score_scale: float | None = None  # by default 1 / sqrt(head_dim)
    writes: bool = True  # if not, rows bring only queries, and read the KV that another layer wrote
    prefix_only: bool = False  # rows write nothing and see just their span's prefix, or its last `window` positions
    sinks: Floats | None = None  # for each head, a logit that joins the softmax's denominator and has no value
    # (beta, original context length): a query is multiplied by 1 + beta * log(1 + floor(position / length))
    query_scaling: tuple[float, int] | None = None


class Draw(NamedTuple):
    """How to sample one row of logits. Each filter looks at the whole distribution at this temperature."""

    row: int
    temperature: float
    top_k: int  # -1 is no limit
    top_p: float
    min_p: float
    key: int  # of 64 bits


TensorT = TypeVar("TensorT")
IndicesT = TypeVar("IndicesT")
MatrixT = TypeVar("MatrixT")
MatrixGroupT = TypeVar("MatrixGroupT")
NormT = TypeVar("NormT")
AttentionT = TypeVar("AttentionT")
KVStoreT = TypeVar("KVStoreT")
BatchT = TypeVar("BatchT")
StepT = TypeVar("StepT", contravariant=True)  # what `prepare` takes besides a `Step`


class Operations(Protocol[TensorT, IndicesT, MatrixT, MatrixGroupT, NormT, AttentionT, KVStoreT, BatchT, StepT]):
    """What a backend implements, over handle types of its own. Everyone else uses it as a `Backend`."""

    instruction_set: str
    kernel_version: str  # changes with the compiled code that does the arithmetic: ours, or a library's
    threads: int

    def make_matrix(
        self,
        parts: Sequence[StoredArray],
        fmt: WeightFormat,
        *,
        bias: Floats | None = None,
        gated: bool = False,
        gains: Floats | None = None,
    ) -> MatrixT:
        """Stack [outputs, inputs] arrays of bf16, f16 or f32, of any shape. The arrays are not kept.

        A gated matrix has two equal parts and computes silu(first) * second. `bias` covers the stacked outputs.
        `gains` has each input's typical size, where 1 is ordinary. A backend may use it to quantise better.
        """

    def matrix_bytes(self, outputs: int, inputs: int, fmt: WeightFormat) -> int:
        """Return the memory that such a matrix will take."""

    def make_group(self, matrices: Sequence[MatrixT]) -> MatrixGroupT:
        """Group one or more matrices of one shape and format, such as the experts of a layer."""

    def make_norm(self, weight: Floats, eps: float) -> NormT:
        """Make an RMS norm."""

    def make_attention(self, spec: AttentionSpec) -> AttentionT: ...

    def make_kv_store(self, layers: int, kv_heads: int, head_dim: int, pages: int, page_size: int) -> KVStoreT:
        """Allocate a store. On a CPU, memory is touched only as pages are written, and low pages lie together."""

    def make_latent_store(self, layers: int, head_dim: int, pages: int, page_size: int) -> KVStoreT:
        """Allocate a store with one head, whose keys serve as their own values. Its pages have no separate values."""

    def prepare(self, step: Step | StepT, store: KVStoreT, group: int = 0) -> BatchT:
        """Work out slots, positions and ancestry once for all layers of a cache group. An index out of range raises."""

    def embed(self, matrix: MatrixT, token_ids: Sequence[int] | IndicesT) -> TensorT:
        """Look up rows of a matrix, so that a tied embedding is stored once."""

    def norm(self, x: TensorT, norm: NormT) -> TensorT: ...

    def linear(
        self, x: TensorT, matrix: MatrixT, norm: NormT | None = None, residual: TensorT | None = None
    ) -> TensorT:
        """Return residual + matrix(norm(x))."""

    def route(self, logits: TensorT, k: int, renormalise: bool) -> tuple[IndicesT, TensorT]:
        """Return each row's k best columns, in ascending order, and their shares; both are [rows, k].

        A share is the softmax over all columns, or with `renormalise` over the k. Ties go to the lowest column.
        """

    def route_sigmoid(
        self, logits: TensorT, k: int, renormalise: bool, bias: Array, groups: int, best_groups: int, scale: float
    ) -> tuple[IndicesT, TensorT]:
        """Route as `route` does, but with DeepSeek-V3's scores, sigmoid(logit) + bias.

        The columns form `groups` equal groups, ranked by the sum of their two best scores. Only columns in the
        `best_groups` best groups can be chosen.

        A share is `scale` times the sigmoid, which `renormalise` first divides by the sum of the k sigmoids.
        """

    def grouped_linear(
        self, x: TensorT, group: MatrixGroupT, members: Ints | IndicesT, rows: Ints | IndicesT | None = None
    ) -> TensorT:
        """Return as row i what `linear` gives for matrix members[i] and row rows[i] of `x`, by default row i."""

    def mix(self, results: TensorT, shares: TensorT, residual: TensorT) -> TensorT:
        """Return residual[r] + the sum of shares[r, j] * results[r * k + j], taken in the order of j."""

    def scale(self, x: TensorT, factor: float) -> TensorT: ...

    def add(self, a: TensorT, b: TensorT) -> TensorT: ...

    def geglu(self, x: TensorT) -> TensorT:
        """Return gelu(first half of a row) * second half, with GELU's tanh form."""

    def clamped_swiglu(self, x: TensorT, limit: float, alpha: float) -> TensorT:
        """Return (up + 1) * gate * sigmoid(alpha * gate), where a row is [gate | up].

        First, gate is cut to at most `limit`, and up to [-limit, limit].
        """

    def sigmoid_gate(self, x: TensorT, gates: TensorT) -> TensorT:
        """Return x * sigmoid(gates). `gates` has the width of `x`, or one gate for each row."""

    def soft_cap(self, x: TensorT, cap: float) -> TensorT:
        """Return cap * tanh(x / cap)."""

    def attend(self, qkv: TensorT, attention: AttentionT, batch: BatchT) -> TensorT:
        """Rotate queries and keys, store the keys and values, and attend. A row of `qkv` is [q | k | v].

        A row is [q | k] for a latent store, and [q] for a layer that does not write. A row that sees nothing gives 0.
        """

    def move_slots(self, store: KVStoreT, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy slots in every layer, one pair after another."""

    def export_pages(self, store: KVStoreT, pages: Sequence[int], out: Halves) -> None:
        """Fill the flat array `out` with whole pages, as [slot, layer, key or value, head, dimension].

        This and `import_pages` may run on another thread, beside a step that writes other pages.
        """

    def import_pages(self, store: KVStoreT, pages: Sequence[int], data: Halves) -> None: ...

    def take(self, x: TensorT, rows: Sequence[int] | IndicesT | None) -> TensorT:
        """Return these rows of `x`, or with None all of them."""

    def concat(self, parts: Sequence[TensorT], axis: int) -> TensorT: ...

    def split(self, x: TensorT, widths: Sequence[int]) -> list[TensorT]:
        """Cut every row into parts."""

    def reshape(self, x: TensorT, width: int) -> TensorT:
        """Return the same values in the same order, in rows of another width."""

    def to_numpy(self, x: TensorT) -> Floats:
        """Return the values on the host. The array may share memory with `x`."""

    def from_numpy(self, x: Floats) -> TensorT: ...

    def make_array(self, values: StoredArray) -> Array:
        """Return a constant as an `Array`, on the backend's device."""

    def arange(self, count: int) -> Array:
        """Return 0 to count - 1 as int32, which serve as indices."""

    def as_array(self, x: TensorT) -> Array:
        """Return the values as an `Array`, which may share memory with `x`."""

    def from_array(self, array: Array) -> TensorT: ...

    def sample(self, logits: Floats, draws: Sequence[Draw]) -> list[int]:
        """Return for each draw the argmax of logit + temperature * noise(key, token), over the tokens that it allows.

        The noise is Gumbel. Ties go to the lowest id. Logits may be -inf. A row gives -1 if no logit is finite, or any
        is NaN or +inf.
        """

    def top_logprobs(self, logits: Floats, temperature: float, k: int) -> tuple[float, list[int]]:
        """Return log(sum(exp(logits / temperature))) of one row, and its k best tokens. Ties go to the lowest id."""

    def rank_drafts(
        self,
        logits: Floats,
        k: int,
        temperatures: Sequence[float],
        keys: Sequence[int],
        sharpness: float,
        token_ids: Ints | None = None,
    ) -> tuple[list[list[int]], list[list[float]]]:
        """Return each row's k best tokens, and softmax(sharpness * score) of each.

        A score is logit + temperature * noise. The noise is that of `sample`. `token_ids` maps the columns of a
        reduced vocabulary to tokens.
        """


Backend: TypeAlias = Operations[Tensor, Indices, Matrix, MatrixGroup, Norm, Attention, KVStore, Batch, ModelInput]


def as_backend(
    operations: Operations[TensorT, IndicesT, MatrixT, MatrixGroupT, NormT, AttentionT, KVStoreT, BatchT, StepT],
) -> Backend:
    """Return the same object, with its handle types hidden. The call makes mypy check that it fits the protocol.

    The cast is sound as long as a handle goes only to the backend that made it.
    """
    return cast(Backend, operations)
