"""The `cuda` backend's operations. The residual stream is float32, and all matrix products share one operand type."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np
import torch
import triton
from torch import Tensor

from tercel.backends import Unsupported, base
from tercel.backends.base import AttentionSpec, Draw, Floats, Halves, Ints, StoredArray, WeightFormat
from tercel.backends.checks import checked_indices
from tercel.backends.coded import CodedMatrix, Coding
from tercel.backends.cuda import activations, matrices, products, rowwise, states
from tercel.backends.cuda.attention import Attention, KVStore, attend, move_slots
from tercel.backends.cuda.delta_net import DeltaNet
from tercel.backends.cuda.device import Gpu, upload_ints
from tercel.backends.cuda.faults import Faults
from tercel.backends.cuda.layout import DeviceStep, Layout, lay_out_spans
from tercel.backends.cuda.matrices import Joined, Matrix, stack_members
from tercel.backends.cuda.rotary import Rotation
from tercel.backends.cuda.rowwise import Norm
from tercel.backends.cuda.states import StateStore, Walks
from tercel.backends.cuda.tiles import TileChooser
from tercel.backends.packing import MatrixFormat
from tercel.backends.recurrent import DeltaNetSpec, Replay, StateSpec, StateWalk
from tercel.backends.threads import thread_count
from tercel.backends.torch.delta_net import slot_values
from tercel.core.errors import InvariantError
from tercel.core.step import Step

OPERANDS = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32, "int8": torch.bfloat16}


@dataclass(slots=True)
class Batch:
    store: KVStore
    layout: Layout


@dataclass(slots=True)
class Used:
    """One example of each shape that a backend has run, for the start-up check."""

    norms: dict[int, Norm] = field(default_factory=dict)
    matrices: dict[Hashable, Matrix] = field(default_factory=dict)
    groups: dict[Hashable, Matrix] = field(default_factory=dict)
    attentions: dict[Hashable, tuple[Attention, bool, int]] = field(default_factory=dict)  # latent, and the page size
    delta_nets: dict[StateSpec, DeltaNet] = field(default_factory=dict)


class CudaBackend:
    """Runs the operations on a GPU.

    Indices may be given as int32 tensors on the device. The host never reads those, so a CUDA graph can capture a pass.
    """

    geglu = staticmethod(activations.geglu)
    clamped_swiglu = staticmethod(activations.clamped_swiglu)
    sigmoid_gate = staticmethod(activations.sigmoid_gate)
    soft_cap = staticmethod(activations.soft_cap)
    route = staticmethod(rowwise.route)
    route_sigmoid = staticmethod(rowwise.route_sigmoid)
    mix = staticmethod(rowwise.mix)

    def __init__(self, device: Gpu, threads: int | None = None, cublas: bool = False, dtype: str = "auto") -> None:
        """`dtype` is the value of `--dtype`. It sets the operand type if the first matrix comes already quantised."""
        self.threads = thread_count(threads)
        torch.set_num_threads(self.threads)
        self.device = device
        self.faults = Faults(device)
        self.used = Used()
        self.instruction_set = f"{device.name} cublas" if cublas else device.name
        self.kernel_version = f"torch {torch.__version__} cuda {torch.version.cuda} triton {triton.__version__}"
        self._tiles = TileChooser(device, cublas)
        self._operand: torch.dtype | None = None
        self._operand_for_codes: torch.dtype = torch.bfloat16 if dtype == "auto" else getattr(torch, dtype)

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
        return matrices.from_floats(self.device, parts, torch.int8 if fmt == "int8" else self.operand, bias, gated)

    def matrix_from_codes(
        self, parts: Sequence[CodedMatrix], *, bias: Floats | None = None, gated: bool = False
    ) -> Matrix:
        self._operand = self._operand or self._operand_for_codes
        return matrices.from_codes(self.device, parts, bias, gated)

    def join_matrices(self, parts: Sequence[Matrix], gated: bool) -> Joined:
        return Joined(parts, gated)

    def matrix_bytes(self, outputs: int, inputs: int, fmt: MatrixFormat) -> int:
        if isinstance(fmt, Coding):
            return matrices.coded_bytes(outputs, inputs, fmt)
        return outputs * (inputs + 4 if fmt == "int8" else inputs * OPERANDS[fmt].itemsize)

    def make_group(self, matrices: Sequence[Matrix | Joined]) -> Matrix | Joined:
        return stack_members(matrices)

    def make_norm(self, weight: Floats, eps: float) -> Norm:
        norm = Norm(self.from_numpy(weight), eps)
        self.used.norms.setdefault(len(weight), norm)
        return norm

    def make_attention(self, spec: AttentionSpec) -> Attention:
        sinks = None if spec.sinks is None else self.from_numpy(spec.sinks) * math.log2(math.e)
        return Attention(spec, Rotation.of(spec, self.from_numpy(spec.frequencies)), sinks)

    def make_kv_store(self, layers: int, kv_heads: int, head_dim: int, pages: int, page_size: int) -> KVStore:
        return KVStore(self._zeros(layers, kv_heads, pages * page_size, 2, head_dim, dtype=torch.float16), page_size)

    def make_latent_store(self, layers: int, head_dim: int, pages: int, page_size: int) -> KVStore:
        return KVStore(self._zeros(layers, 1, pages * page_size, 1, head_dim, dtype=torch.float16), page_size)

    def prepare(self, step: Step | DeviceStep, store: KVStore, group: int = 0) -> Batch:
        if isinstance(step, DeviceStep):
            return Batch(store, step.layouts[group])
        return Batch(store, lay_out_spans(self.device, step.spans, group, store.pages, store.page_size))

    def embed(self, matrix: Matrix | Joined, token_ids: Sequence[int] | Tensor) -> Tensor:
        assert isinstance(matrix, Matrix)
        tokens = self._indices(token_ids, matrix.outputs, "token")
        return matrices.widen(matrix, lambda tensor: rowwise.gather(tensor, tokens, torch.float32, self.faults))

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.rms_norm(x, norm, torch.float32)

    def linear(
        self, x: Tensor, matrix: Matrix | Joined, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        x = x.to(self.operand) if norm is None else rowwise.rms_norm(x, norm, self.operand)
        if isinstance(matrix, Joined):
            y = _join_results([self.linear(x, part) for part in matrix.parts], matrix.gated)
            return y if residual is None else residual + y
        self.used.matrices.setdefault(matrix.form, matrix)
        return products.multiply(x.contiguous(), matrix, residual, self._tiles.for_matrix(x, matrix))

    def grouped_linear(
        self, x: Tensor, group: Matrix | Joined, members: Ints | Tensor, rows: Ints | Tensor | None = None
    ) -> Tensor:
        if isinstance(group, Joined):
            return _join_results([self.grouped_linear(x, part, members, rows) for part in group.parts], group.gated)
        pairs = len(x if rows is None else rows)
        if len(members) != pairs:
            raise InvariantError(f"the number of members is {len(members)}, not {pairs}")
        self.used.groups.setdefault(group.form, group)
        members = self._indices(members, len(group.weight), "member")
        rows = None if rows is None else self._indices(rows, len(x), "row")
        x = x.to(self.operand).contiguous()
        return products.multiply_grouped(x, group, members, rows, self._tiles.for_group(x), self.faults)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def attend(self, qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
        store = batch.store
        self.used.attentions.setdefault(attention.form, (attention, store.latent, store.page_size))
        return attend(qkv, attention, store, batch.layout, self.operand, self.device.shared_memory)

    def move_slots(self, store: KVStore, sources: Sequence[int], targets: Sequence[int]) -> None:
        if len(sources) != len(targets):
            raise InvariantError(f"{len(sources)} slots cannot move to {len(targets)}")
        source_list = self._indices(sources, store.capacity, "slot")[None]
        target_list = self._indices(targets, store.capacity, "slot")[None]
        move_slots(store, source_list, target_list)

    def export_pages(self, store: KVStore, pages: Sequence[int], out: Halves) -> None:
        stored = store.slots[:, :, self._slots_of(store, pages)]
        out[:] = stored.permute(2, 0, 3, 1, 4).flatten().cpu().numpy().view(np.uint16)

    def import_pages(self, store: KVStore, pages: Sequence[int], data: Halves) -> None:
        slots = self._slots_of(store, pages)
        layers, heads, _, parts, head_dim = store.slots.shape
        values = self.device.copy_in(data.view(np.float16)).view(len(slots), layers, parts, heads, head_dim)
        store.slots[:, :, slots] = values.permute(1, 3, 0, 2, 4)

    def take(self, x: Tensor, rows: Sequence[int] | Tensor | None) -> Tensor:
        return x if rows is None else rowwise.gather(x, self._indices(rows, len(x), "row"), x.dtype, self.faults)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(parts), axis)

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        return [part.contiguous() for part in x.split(list(widths), 1)]  # the kernels take no strides

    def reshape(self, x: Tensor, width: int) -> Tensor:
        return x.reshape(-1, width)

    def to_numpy(self, x: Tensor) -> Floats:
        self.faults.check()
        return x.float().cpu().numpy()

    def from_numpy(self, x: Floats) -> Tensor:
        return torch.tensor(x, dtype=torch.float32, device=self.device.place)

    def make_array(self, values: StoredArray) -> Tensor:
        return self.device.copy_in(values)

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.device.place)

    def as_array(self, x: Tensor) -> Tensor:
        return x.float()

    def from_array(self, array: Tensor) -> Tensor:
        return array.contiguous()

    def make_state_store(self, layers: int, spec: StateSpec, slots: int) -> StateStore:
        return StateStore(self._zeros(slots, layers, spec.values, dtype=torch.float32))

    def make_delta_net(self, spec: DeltaNetSpec) -> DeltaNet:
        arrays = (np.ascontiguousarray(spec.convolution.T), spec.a_log, spec.dt_bias, spec.norm_weight)
        convolution, a_log, dt_bias, norm_weight = map(self.from_numpy, arrays)
        return DeltaNet(spec.layer, spec.state, convolution, a_log, dt_bias, norm_weight, spec.norm_eps)

    def prepare_walks(self, walks: Sequence[StateWalk], store: StateStore) -> Walks:
        return states.prepare_walks(self.device, walks, store)

    def delta_net(self, qkvz: Tensor, ba: Tensor, layer: DeltaNet, batch: Walks) -> Tensor:
        self.used.delta_nets.setdefault(layer.state, layer)
        return batch.run(layer, qkvz, ba)

    def replay(self, store: StateStore, replays: Sequence[Replay]) -> None:
        states.replay(self.device, store, replays)

    def export_state(self, store: StateStore, slot: int, out: Floats) -> None:
        out[:] = slot_values(store.slots, slot, len(out)).cpu().numpy()

    def import_state(self, store: StateStore, slot: int, data: Floats) -> None:
        slot_values(store.slots, slot, len(data)).copy_(self.device.copy_in(data))
        store.trees.pop(slot, None)

    # These operations take logits on the host, so only `HostDrivenBackend` implements them. The graph runner never
    # calls them, since it samples on the device.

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

    def _zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device.place)

    def _indices(self, values: Sequence[int] | Ints | Tensor, limit: int, what: str) -> Tensor:
        if isinstance(values, Tensor):
            return values
        return upload_ints(self.device, checked_indices(values, limit, what))

    def _slots_of(self, store: KVStore, pages: Sequence[int]) -> Tensor:
        first_slots = checked_indices(pages, store.pages, "page") * store.page_size
        return self.device.copy_in((first_slots[:, None] + np.arange(store.page_size)).ravel())


def on_device(x: base.Tensor | base.Indices | None) -> Tensor:
    """Return a handle of this backend as the torch tensor that it is."""
    assert isinstance(x, Tensor)
    return x


def _join_results(parts: list[Tensor], gated: bool) -> Tensor:
    joined = torch.cat(parts, 1)
    return activations.swiglu(joined) if gated else joined


def _lacks(operation: str) -> NoReturn:
    raise Unsupported(f"it has no `{operation}` operation")
