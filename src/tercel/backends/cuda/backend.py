"""The models' operations on a GPU. The residual stream is float32, and the operands of products have one format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tercel.backends import Unsupported
from tercel.backends.base import AttentionSpec, Floats, Halves, WeightFormat
from tercel.backends.cuda import attention, rowwise
from tercel.backends.cuda.attention import ENDLESS, PIECE, KVStore, Layout
from tercel.backends.cuda.device import Gpu, upload_ints
from tercel.backends.cuda.products import Matrix, Products, multiply_grouped
from tercel.backends.torch import Norm, TorchBackend
from tercel.core.errors import InvariantError
from tercel.core.step import ROOT, Span, Step

OPERANDS = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32, "int8": torch.bfloat16}
_QUANTISED_AT_ONCE = 8192  # outputs


class DeviceStep(Step):
    """A step whose tokens and places only the device knows. With no `output_rows`, every row is wanted."""

    def __init__(
        self,
        layouts: Mapping[int, Layout],
        tokens: Tensor,
        output_rows: Any = None,
        taps: Sequence[int] = (),
        features: Any = None,
    ) -> None:
        super().__init__((), output_rows, taps, features)
        self.layouts = layouts  # by cache group
        self._tokens = tokens

    def token_ids(self) -> Any:
        return self._tokens


@dataclass(slots=True)
class Batch:
    store: KVStore
    layout: Layout


class CudaBackend(TorchBackend):
    """Wherever the contract takes a list of indices, this also takes an int32 tensor, which it never reads back."""

    def __init__(self, device: Gpu, threads: int | None = None, cublas: bool = False) -> None:
        super().__init__(threads)
        self.device = device
        self.products = Products(device, cublas)
        self.instruction_set = device.name + " cublas" * cublas
        self.operand: Any = None  # the first matrix decides, and later float weights are converted to it

    def make_matrix(
        self,
        parts: Sequence[NDArray[Any]],
        fmt: WeightFormat,
        *,
        bias: Floats | None = None,
        gated: bool = False,
        gains: Floats | None = None,
    ) -> Any:
        if fmt not in OPERANDS:
            raise Unsupported(f"it has no {fmt} weights")
        self.operand = self.operand or OPERANDS[fmt]

        def join(tensors: Sequence[Tensor]) -> Tensor:
            return torch.stack(list(tensors), 1).flatten(0, 1) if gated else torch.cat(list(tensors))

        weight = join([self._to_device(part) for part in parts])
        biases = None if bias is None else join(self.from_numpy(bias).chunk(2 if gated else 1))
        if fmt != "int8":
            return Matrix(weight.to(self.operand), None, biases, gated)
        scales = weight.abs().amax(1).float().clamp(min=1e-30) / 127
        blocks = zip(weight.split(_QUANTISED_AT_ONCE), scales.split(_QUANTISED_AT_ONCE), strict=True)
        levels = torch.cat([(block / scale[:, None]).round().to(torch.int8) for block, scale in blocks])
        return Matrix(levels, scales, biases, gated)

    def matrix_bytes(self, outputs: int, inputs: int, fmt: WeightFormat) -> int:
        return outputs * (inputs + 4 if fmt == "int8" else inputs * OPERANDS[fmt].itemsize)

    def make_group(self, matrices: Sequence[Any]) -> Any:
        """This copies them into one tensor."""
        if any(matrix.bias is not None for matrix in matrices):
            raise Unsupported("its experts have no biases")
        scales = None if matrices[0].scales is None else torch.stack([matrix.scales for matrix in matrices])
        return Matrix(torch.stack([matrix.weight for matrix in matrices]), scales, None, matrices[0].gated)

    def make_attention(self, spec: AttentionSpec) -> Any:
        if spec.head_dim > attention.MOST_HEAD_DIM or spec.heads > attention.MOST_GROUP * spec.kv_heads:
            limits = f"{attention.MOST_HEAD_DIM} dimensions, and {attention.MOST_GROUP} of them share a KV head"
            raise Unsupported(f"its attention heads have at most {limits}")
        if spec.value_norm or spec.score_scale or not spec.writes or 2 * len(spec.frequencies) < spec.head_dim:
            raise Unsupported("it has no latent, read-only or partly rotated attention")
        return spec, self.from_numpy(spec.frequencies)

    def make_kv_store(self, layers: int, kv_heads: int, head_dim: int, pages: int, page_size: int) -> Any:
        shape = (layers, kv_heads, pages * page_size, 2, head_dim)
        return KVStore(torch.zeros(shape, dtype=torch.float16, device=self.device.place), page_size)

    def prepare(self, step: Step, store: Any, group: int = 0) -> Any:
        layout = step.layouts[group] if isinstance(step, DeviceStep) else self._lay_out(step.spans, store, group)
        return Batch(store, layout)

    def embed(self, matrix: Any, token_ids: Sequence[int] | Tensor) -> Tensor:
        tokens = self._indices(token_ids, len(matrix.weight), "token")
        return rowwise.gather(matrix.weight, tokens, torch.float32, matrix.scales)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.rms_norm(x, norm.weight, norm.eps, torch.float32)

    def linear(self, x: Tensor, matrix: Any, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        x = x.to(self.operand) if norm is None else rowwise.rms_norm(x, norm.weight, norm.eps, self.operand)
        return self.products.multiply(x.contiguous(), matrix, residual)

    def route(self, logits: Tensor, k: int, renormalise: bool) -> tuple[Any, Tensor]:
        return rowwise.route(logits, k, renormalise)

    def grouped_linear(self, x: Tensor, group: Any, members: Any, rows: Any = None) -> Tensor:
        members = self._indices(members, len(group.weight), "member")
        rows = None if rows is None else self._indices(rows, len(x), "row")
        return multiply_grouped(x.to(self.operand), group, members, rows)

    def mix(self, results: Tensor, shares: Tensor, residual: Tensor) -> Tensor:
        return rowwise.mix(results, shares, residual)

    def attend(self, qkv: Tensor, layer: Any, batch: Any) -> Tensor:
        spec, frequencies = layer
        return attention.attend(qkv, spec, frequencies, batch.store, batch.layout, self.operand)

    def move_slots(self, store: Any, sources: Sequence[int], targets: Sequence[int]) -> None:
        pairs = (self._indices(slots, store.slots.shape[2], "slot")[None] for slots in (sources, targets))
        attention.move_slots(store, *pairs)

    def export_pages(self, store: Any, pages: Sequence[int], out: Halves) -> None:
        stored = store.slots[:, :, self._slots_of(store, pages)]
        out[:] = stored.permute(2, 0, 3, 1, 4).flatten().cpu().numpy().view(np.uint16)

    def import_pages(self, store: Any, pages: Sequence[int], data: Halves) -> None:
        slots = self._slots_of(store, pages)
        (layers, heads, _, _, dim) = store.slots.shape
        values = self._to_device(data.view(np.float16)).view(len(slots), layers, 2, heads, dim)
        store.slots[:, :, slots] = values.permute(1, 3, 0, 2, 4)

    def take(self, x: Tensor, rows: Sequence[int] | Tensor | None) -> Tensor:
        return x if rows is None else rowwise.gather(x, self._indices(rows, len(x), "row"), x.dtype)

    def to_numpy(self, x: Tensor) -> Floats:
        return x.float().cpu().numpy()

    def from_numpy(self, x: Floats) -> Tensor:
        return torch.tensor(x, dtype=torch.float32, device=self.device.place)

    def _to_device(self, array: NDArray[Any]) -> Tensor:
        array = np.require(array, requirements=["C", "W"])
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(self.device.place)
        return torch.from_numpy(array).to(self.device.place)

    def _indices(self, values: Any, limit: int, what: str) -> Tensor:
        return values if isinstance(values, Tensor) else upload_ints(self.device, _checked(values, limit, what))

    def _slots_of(self, store: KVStore, pages: Sequence[int]) -> Tensor:
        size = store.page_size
        own = _checked(pages, store.slots.shape[2] // size, "page")
        return self._to_device((own[:, None] * size + np.arange(size)).ravel())

    def _lay_out(self, spans: Sequence[Span], store: KVStore, group: int) -> Layout:
        size = store.page_size
        most = PIECE.value
        pages = list[int]()
        positions = list[int]()
        slots = list[int]()
        pieces = []
        trails = {}
        for span in spans:
            tree = span.start + span.run
            new_nodes = len(span.tokens) - span.run
            if not 0 <= new_nodes <= len(span.parents) <= most or span.leased > len(span.page_tables[group]) * size:
                raise InvariantError(f"a span at {span.start} has rows or nodes that do not fit its pages or its tree")
            own = _checked(span.page_tables[group], store.slots.shape[2] // size, "page")
            indices = np.arange(span.start, tree + len(span.parents))
            written = (own[indices // size] * size + indices % size).tolist()
            for done in range(0, span.run, most):
                pieces.append((len(slots) + done, min(span.run - done, most), len(pages), ENDLESS.value))
            positions += range(span.start, tree)
            slots += written[: span.run]
            paths: dict[int, list[int]] = {ROOT: []}
            for node, parent in enumerate(span.parents):
                paths[node] = [*paths[parent], written[span.run + node]]
            if new_nodes:
                pieces.append((len(slots), new_nodes, len(pages), tree))
            for node in range(len(span.parents) - new_nodes, len(span.parents)):
                trails[len(slots)] = paths[node]
                positions.append(tree + len(paths[node]) - 1)
                slots.append(paths[node][-1])
            pages += span.page_tables[group]
        table = np.zeros((len(slots) if trails else 0, most), np.int32)
        for row, trail in trails.items():
            table[row, : len(trail)] = trail
        return Layout(
            upload_ints(self.device, pages),
            upload_ints(self.device, pieces),
            upload_ints(self.device, positions),
            upload_ints(self.device, slots),
            self.device.upload(table) if trails else None,
            max((piece[1] for piece in pieces), default=0),
        )


def _checked(values: Any, limit: int, what: str) -> NDArray[np.int64]:
    array = np.array(values, np.int64)
    if len(outside := array[(array < 0) | (array >= limit)]):
        raise InvariantError(f"{what} {outside[0]} is outside [0, {limit})")
    return array
