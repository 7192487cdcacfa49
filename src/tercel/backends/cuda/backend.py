"""The models' operations on a GPU. The residual stream is float32, and the operands of products have one format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import torch
import triton
from torch import Tensor

from tercel.backends import Unsupported, base
from tercel.backends.base import AttentionSpec, Draw, Floats, Halves, Ints, StoredArray, WeightFormat
from tercel.backends.cuda import rowwise
from tercel.backends.cuda.attention import Attention, KVStore, attend, check_supported, move_slots
from tercel.backends.cuda.device import Gpu, upload_ints
from tercel.backends.cuda.layout import DeviceStep, Layout, checked_indices, lay_out_spans
from tercel.backends.cuda.products import Matrix, MatrixGroup, Products, multiply_grouped
from tercel.backends.cuda.rowwise import Norm
from tercel.backends.threads import thread_count
from tercel.core.step import Step

OPERANDS = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32, "int8": torch.bfloat16}
_OUTPUTS_QUANTISED_AT_ONCE = 8192


@dataclass(slots=True)
class Batch:
    store: KVStore
    layout: Layout


class CudaBackend:
    """Implements `Operations`. Indices may be int32 tensors, which are never read back, so graphs can be captured."""

    def __init__(self, device: Gpu, threads: int | None = None, cublas: bool = False) -> None:
        self.threads = thread_count(threads)
        torch.set_num_threads(self.threads)
        self.device = device
        self.products = Products(device, cublas)
        self.instruction_set = f"{device.name} cublas" if cublas else device.name
        self.kernel_version = f"torch {torch.__version__} cuda {torch.version.cuda} triton {triton.__version__}"
        self._operand: torch.dtype | None = None

    @property
    def operand(self) -> torch.dtype:
        """The format of every product's operands. The first matrix decides, and later float weights take its format."""
        return self._operand or torch.float32

    def make_matrix(
        self,
        parts: Sequence[StoredArray],
        fmt: WeightFormat,
        *,
        bias: Floats | None = None,
        gated: bool = False,
        gains: Floats | None = None,
    ) -> Matrix:
        if fmt not in OPERANDS:
            raise Unsupported(f"it has no {fmt} weights")
        self._operand = self._operand or OPERANDS[fmt]

        def join(tensors: Sequence[Tensor]) -> Tensor:
            return torch.stack(list(tensors), 1).flatten(0, 1) if gated else torch.cat(list(tensors))

        weight = join([self._to_device(part) for part in parts])
        biases = None if bias is None else join(self.from_numpy(bias).chunk(2 if gated else 1))
        if fmt != "int8":
            return Matrix(weight.to(self.operand), None, biases, gated)
        scales = weight.abs().amax(1).float().clamp(min=1e-30) / 127
        blocks = zip(weight.split(_OUTPUTS_QUANTISED_AT_ONCE), scales.split(_OUTPUTS_QUANTISED_AT_ONCE), strict=True)
        levels = torch.cat([(block / scale[:, None]).round().to(torch.int8) for block, scale in blocks])
        return Matrix(levels, scales, biases, gated)

    def matrix_bytes(self, outputs: int, inputs: int, fmt: WeightFormat) -> int:
        return outputs * (inputs + 4 if fmt == "int8" else inputs * OPERANDS[fmt].itemsize)

    def make_group(self, matrices: Sequence[Matrix]) -> MatrixGroup:
        """Copy the matrices into one tensor."""
        if any(matrix.bias is not None for matrix in matrices):
            raise Unsupported("its experts have no biases")
        weight = torch.stack([matrix.weight for matrix in matrices])
        scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
        return MatrixGroup(weight, torch.stack(scales) if scales else None, matrices[0].gated)

    def make_norm(self, weight: Floats, eps: float) -> Norm:
        return Norm(self.from_numpy(weight), eps)

    def make_attention(self, spec: AttentionSpec) -> Attention:
        check_supported(spec)
        return Attention(spec, self.from_numpy(spec.frequencies), _own_norm(spec.query_norm), _own_norm(spec.key_norm))

    def make_kv_store(self, layers: int, kv_heads: int, head_dim: int, pages: int, page_size: int) -> KVStore:
        shape = (layers, kv_heads, pages * page_size, 2, head_dim)
        return KVStore(torch.zeros(shape, dtype=torch.float16, device=self.device.place), page_size)

    def prepare(self, step: Step | DeviceStep, store: KVStore, group: int = 0) -> Batch:
        if isinstance(step, DeviceStep):
            return Batch(store, step.layouts[group])
        return Batch(store, lay_out_spans(self.device, step.spans, group, store.pages, store.page_size))

    def embed(self, matrix: Matrix, token_ids: Sequence[int] | Tensor) -> Tensor:
        tokens = self._indices(token_ids, len(matrix.weight), "token")
        return rowwise.gather(matrix.weight, tokens, torch.float32, matrix.scales)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.rms_norm(x, norm, torch.float32)

    def linear(self, x: Tensor, matrix: Matrix, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        x = x.to(self.operand) if norm is None else rowwise.rms_norm(x, norm, self.operand)
        return self.products.multiply(x.contiguous(), matrix, residual)

    def route(self, logits: Tensor, k: int, renormalise: bool) -> tuple[Tensor, Tensor]:
        return rowwise.route(logits, k, renormalise)

    def grouped_linear(
        self, x: Tensor, group: MatrixGroup, members: Ints | Tensor, rows: Ints | Tensor | None = None
    ) -> Tensor:
        members = self._indices(members, len(group.weight), "member")
        rows = None if rows is None else self._indices(rows, len(x), "row")
        return multiply_grouped(x.to(self.operand), group, members, rows)

    def mix(self, results: Tensor, shares: Tensor, residual: Tensor) -> Tensor:
        return rowwise.mix(results, shares, residual)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def attend(self, qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
        return attend(qkv, attention, batch.store, batch.layout, self.operand)

    def move_slots(self, store: KVStore, sources: Sequence[int], targets: Sequence[int]) -> None:
        source_list = self._indices(sources, store.capacity, "slot")[None]
        target_list = self._indices(targets, store.capacity, "slot")[None]
        move_slots(store, source_list, target_list)

    def export_pages(self, store: KVStore, pages: Sequence[int], out: Halves) -> None:
        stored = store.slots[:, :, self._slots_of(store, pages)]
        out[:] = stored.permute(2, 0, 3, 1, 4).flatten().cpu().numpy().view(np.uint16)

    def import_pages(self, store: KVStore, pages: Sequence[int], data: Halves) -> None:
        slots = self._slots_of(store, pages)
        layers, heads, _, _, head_dim = store.slots.shape
        values = self._to_device(data.view(np.float16)).view(len(slots), layers, 2, heads, head_dim)
        store.slots[:, :, slots] = values.permute(1, 3, 0, 2, 4)

    def take(self, x: Tensor, rows: Sequence[int] | Tensor | None) -> Tensor:
        return x if rows is None else rowwise.gather(x, self._indices(rows, len(x), "row"), x.dtype)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(parts), axis)

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        return [part.contiguous() for part in x.split(list(widths), 1)]  # the kernels take no strides

    def reshape(self, x: Tensor, width: int) -> Tensor:
        return x.reshape(-1, width)

    def to_numpy(self, x: Tensor) -> Floats:
        return x.float().cpu().numpy()

    def from_numpy(self, x: Floats) -> Tensor:
        return torch.tensor(x, dtype=torch.float32, device=self.device.place)

    # These have no kernels yet.

    def make_latent_store(self, layers: int, head_dim: int, pages: int, page_size: int) -> KVStore:
        _lacks("make_latent_store")

    def route_sigmoid(
        self, logits: Tensor, k: int, renormalise: bool, bias: Floats, groups: int, best_groups: int, scale: float
    ) -> tuple[Tensor, Tensor]:
        _lacks("route_sigmoid")

    def geglu(self, x: Tensor) -> Tensor:
        _lacks("geglu")

    def clamped_swiglu(self, x: Tensor, limit: float, alpha: float) -> Tensor:
        _lacks("clamped_swiglu")

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        _lacks("sigmoid_gate")

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        _lacks("soft_cap")

    # These read logits on the host. The graph runner samples on the device, and `HostDrivenBackend` has them.

    def sample(self, logits: Floats, draws: Sequence[Draw]) -> list[int]:
        _lacks("sample")

    def top_logprobs(self, logits: Floats, temperature: float, k: int) -> tuple[float, list[int]]:
        _lacks("top_logprobs")

    def rank_drafts(
        self,
        logits: Floats,
        k: int,
        temperatures: Sequence[float],
        keys: Sequence[int],
        sharpness: float,
        token_ids: Ints | None = None,
    ) -> tuple[list[list[int]], list[list[float]]]:
        _lacks("rank_drafts")

    def _to_device(self, array: StoredArray) -> Tensor:
        array = np.require(array, requirements=["C", "W"])
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(self.device.place)
        return torch.from_numpy(array).to(self.device.place)

    def _indices(self, values: Sequence[int] | Ints | Tensor, limit: int, what: str) -> Tensor:
        if isinstance(values, Tensor):
            return values
        return upload_ints(self.device, checked_indices(values, limit, what))

    def _slots_of(self, store: KVStore, pages: Sequence[int]) -> Tensor:
        first_slots = checked_indices(pages, store.pages, "page") * store.page_size
        return self._to_device((first_slots[:, None] + np.arange(store.page_size)).ravel())


def on_device(x: base.Tensor | base.Indices | None) -> Tensor:
    """Return a handle of this backend as the torch tensor that it is."""
    assert isinstance(x, Tensor)
    return x


def _own_norm(norm: base.Norm | None) -> Norm | None:
    assert norm is None or isinstance(norm, Norm)
    return norm


def _lacks(operation: str) -> NoReturn:
    raise Unsupported(f"it has no `{operation}` operation")
