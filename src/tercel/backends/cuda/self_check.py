"""Compares the kernels with their twins in the `torch` backend, at the shapes that a backend has run so far."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tercel.backends import Unsupported, base
from tercel.backends.base import AttentionSpec, Floats
from tercel.backends.cuda.attention import Attention
from tercel.backends.cuda.backend import CudaBackend, on_device
from tercel.backends.cuda.delta_net import DeltaNet
from tercel.backends.cuda.matrices import Matrix, widen
from tercel.backends.cuda.rowwise import Norm
from tercel.backends.recurrent import NO_STATE, DeltaNetSpec, Replay, Save, StateWalk, recurrent
from tercel.backends.torch import TorchBackend
from tercel.backends.torch import backend as twin_types
from tercel.backends.torch import common as twin_common
from tercel.core.step import ROOT, Span, Step

CONTEXT = 570  # more key tiles than splits, and the tree crosses a tile's edge
RUN = 70  # two query tiles
_TREE = (ROOT, ROOT, 1, 2, 0, 3, 5)
_PATH = (1, 2, 3)
_SAMPLED_OUTPUTS = 64
_ROWS = 40  # more than a tile of one expert's rows
_TOLERANCE = 0.1  # of a typical row's length. Rounding gives about a tenth of that, and a wrong kernel far more
_EXPERTS = 24


def check_kernels(cuda: CudaBackend) -> None:
    """Raise `Unsupported` if a kernel and its twin differ.

    If the backend has run nothing yet, only the activations, the routers and any norms that it has made are checked.
    """
    check = _Check(cuda)
    used = cuda.used
    check.row_operations()
    for norm in list(used.norms.values()):
        check.norm(norm)
    for matrix in list(used.matrices.values()):
        check.product(matrix)
    for group in list(used.groups.values()):
        check.grouped_product(group)
    for attention, latent, page_size in list(used.attentions.values()):
        check.attention(attention, latent, page_size)
    for net in list(used.delta_nets.values()):
        check.delta_net(net)


class _Check:
    def __init__(self, cuda: CudaBackend) -> None:
        self._cuda = cuda
        self._twin = TorchBackend(cuda.threads)
        self._both = (base.as_backend(cuda), base.as_backend(self._twin))
        self._random = np.random.default_rng(0)

    def row_operations(self) -> None:
        x = self._normal(3, _EXPERTS)
        bias = self._normal(_EXPERTS) / 4
        results = self._normal(3 * _EXPERTS, _EXPERTS)

        def compute(ops: base.Backend) -> list[base.Tensor]:
            rows = ops.from_numpy(x)
            return [
                ops.geglu(rows),
                ops.clamped_swiglu(rows, 1.0, 1.7),
                ops.sigmoid_gate(rows, ops.take(rows, [2, 0, 1])),
                ops.soft_cap(rows, 2.0),
                ops.mix(ops.from_numpy(results), rows, rows),
                ops.route(rows, 4, True)[1],
                ops.route_sigmoid(rows, 4, True, ops.make_array(bias), 4, 2, 2.5)[1],
            ]

        for found, expected in zip(*map(compute, self._both), strict=True):
            self._compare("an activation or a router", found, expected)

    def norm(self, norm: Norm) -> None:
        x = self._normal(2, len(norm.weight))
        found = self._cuda.norm(self._cuda.from_numpy(x), norm)
        self._compare("the norm", found, self._twin.norm(self._twin.from_numpy(x), self._twin_norm(norm)))

    def product(self, matrix: Matrix) -> None:
        columns, twin_matrix = self._sample(matrix)
        x = self._normal(1 + _ROWS, matrix.inputs)
        found = torch.cat([self._cuda.linear(self._cuda.from_numpy(rows), matrix) for rows in (x[:1], x[1:])])
        expected = self._twin.linear(self._twin.from_numpy(x), twin_matrix)
        self._compare(f"the product with {matrix.outputs} x {matrix.inputs} weights", found[:, columns], expected)

    def grouped_product(self, group: Matrix) -> None:
        columns, first = self._sample(group.member(0))
        _, last = self._sample(group.member(-1))
        x = self._normal(1 + _ROWS, group.inputs)
        is_last = (np.arange(len(x)) % 8 != 7).astype(np.int32)
        members = is_last * (len(group.weight) - 1)
        parts = (slice(1), slice(1, None))
        found = torch.cat([self._cuda.grouped_linear(self._cuda.from_numpy(x[i]), group, members[i]) for i in parts])
        expected = self._twin.grouped_linear(self._twin.from_numpy(x), [first, last], is_last)
        self._compare(f"the experts' product with {group.inputs} inputs", found[:, columns], expected)

    def attention(self, attention: Attention, latent: bool, page_size: int) -> None:
        spec = replace(attention.spec, layer=0)
        parts = 1 if latent else 2
        leased = CONTEXT + RUN + len(_TREE)
        pages = -(-leased // page_size)
        tables = self._random.permutation(2 * pages).reshape(2, pages).tolist()
        spans = [
            Span([tables[0]], leased, CONTEXT, 3, [0] * (3 + len(_TREE)), _TREE),
            Span([tables[1]], leased, 5, RUN, [0] * RUN),
        ]
        step = Step(spans, ())
        history = self._normal(2 * pages * page_size * parts * spec.kv_heads * spec.head_dim).astype(np.float16)
        qkv = self._normal(step.rows, (spec.heads + spec.writes * parts * spec.kv_heads) * spec.head_dim)

        def compute(ops: base.Backend, own_spec: AttentionSpec) -> base.Tensor:
            if latent:
                store = ops.make_latent_store(1, spec.head_dim, 2 * pages, page_size)
            else:
                store = ops.make_kv_store(1, spec.kv_heads, spec.head_dim, 2 * pages, page_size)
            ops.import_pages(store, range(2 * pages), history.view(np.uint16))
            return ops.attend(ops.from_numpy(qkv), ops.make_attention(own_spec), ops.prepare(step, store))

        rotation = attention.rotation
        twin_spec = replace(
            spec,
            query_norm=rotation.query_norm and self._twin_norm(rotation.query_norm),
            key_norm=rotation.key_norm and self._twin_norm(rotation.key_norm),
            value_norm=rotation.value_norm and self._twin_norm(rotation.value_norm),
        )
        found, expected = map(compute, self._both, (spec, twin_spec))
        self._compare(f"attention with {spec.heads} heads of {spec.head_dim}", found, expected)

    def delta_net(self, net: DeltaNet) -> None:
        state = net.state
        arrays = (net.convolution.T, net.a_log, net.dt_bias, net.norm_weight)
        convolution, a_log, dt_bias, norm_weight = map(self._cuda.to_numpy, arrays)
        spec = DeltaNetSpec(0, state, convolution, a_log, dt_bias, norm_weight, net.norm_eps)
        first = [StateWalk(NO_STATE, 0, 20, [Save(2, 1)], _TREE, len(_TREE))]
        after_replay = [StateWalk(0, 0, 1), StateWalk(1, 2, 1)]
        qkvz = self._normal(22 + len(_TREE), state.channels + state.value_heads * state.value_dim)
        ba = self._normal(len(qkvz), 2 * state.value_heads)

        def compute(ops: base.Backend) -> Tensor:
            own = recurrent(ops)
            store = own.make_state_store(1, state, 3)
            layer = own.make_delta_net(spec)

            def walk(rows: slice, walks: list[StateWalk]) -> Tensor:
                batch = own.prepare_walks(walks, store)
                return on_device(own.delta_net(ops.from_numpy(qkvz[rows]), ops.from_numpy(ba[rows]), layer, batch))

            before = walk(slice(-2), first)
            own.replay(store, [Replay(0, _PATH)])
            return torch.cat([before, walk(slice(-2, None), after_replay)])

        self._compare("the delta net", *map(compute, self._both))

    def _sample(self, matrix: Matrix) -> tuple[list[int], twin_types.Matrix]:
        """Choose some output columns, and make the twin's matrix for only those. The whole one would take seconds."""
        parts = 2 if matrix.gated else 1
        columns = np.linspace(0, matrix.outputs // parts - 1, _SAMPLED_OUTPUTS).astype(int).tolist()
        outputs = [parts * column + part for part in range(parts) for column in columns]
        weight = widen(matrix, lambda tensor: tensor[outputs].float()).cpu()
        bias = None if matrix.bias is None else matrix.bias[outputs].cpu()
        return columns, twin_types.Matrix(weight, bias, matrix.gated)

    def _twin_norm(self, norm: Norm) -> twin_common.Norm:
        return self._twin.make_norm(self._cuda.to_numpy(norm.weight), norm.eps)

    def _normal(self, *shape: int) -> Floats:
        return self._random.standard_normal(shape, np.float32)

    def _compare(self, kernel: str, found: base.Tensor, expected: base.Tensor) -> None:
        right = on_device(expected).numpy()
        errors = np.linalg.norm(self._cuda.to_numpy(on_device(found)) - right, axis=1)
        lengths = np.linalg.norm(right, axis=1)
        # The median is a floor, since a row of one value may be nearly zero while its rounding error is not.
        if not (errors <= _TOLERANCE * np.maximum(lengths, np.median(lengths))).all():
            raise Unsupported(f"its kernel for {kernel} gives wrong results on this GPU")
