"""The MLP of a mixture of experts, and the seam at which its rows may travel to other ranks.

Whatever the layout on disk, a `Checkpoint` lists expert i of a layer as `<layer>.mlp.experts.<i>.gate_proj.weight`,
`up_proj` and `down_proj`, and the router as `<layer>.mlp.gate.weight` (see expert_layouts.py). So a tensor belongs to a
routed expert exactly when its name contains ".experts.", and reading it reads no other expert.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tercel.backends.base import Backend, Ints, Matrix, Norm, Tensor, WeightFormat
from tercel.models.config import ExpertConfig
from tercel.models.expert_layouts import router_name


class Dispatcher(Protocol):
    def own_experts(self, total: int) -> range:
        """The experts that this rank loads."""

    def run(self, x: Tensor, choices: Ints, total: int, compute: Callable[[Tensor, Ints, Ints], Tensor]) -> Tensor:
        """The unweighted results, [rows * k, hidden], in the order of `choices`. Called even with zero rows.

        `x` is the normed input, and `choices` is [rows, k], ascending within a row. `compute(x, rows, experts)` gives
        one row for each pair of a row of its `x` and an index within `own_experts`, in the order given.
        """


class LocalDispatcher:
    """Every expert is here."""

    def own_experts(self, total: int) -> range:
        return range(total)

    def run(self, x: Tensor, choices: Ints, total: int, compute: Callable[[Tensor, Ints, Ints], Tensor]) -> Tensor:
        rows, k = choices.shape
        return compute(x, np.arange(rows, dtype=np.int32).repeat(k), choices.ravel())


class ExpertWeights(Protocol):
    """What a source of weights must add to `Weights` for a model with experts."""

    backend: Backend
    dispatcher: Dispatcher

    def router(self, layer: str, experts: int, hidden: int, fmt: WeightFormat | None = None) -> Matrix: ...

    def floats(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]: ...

    def experts(self, layer: str, total: int, hidden: int, size: int) -> list[tuple[Matrix, Matrix]]:
        """The gated matrix and the down matrix of each expert that the dispatcher owns."""


class ExpertMLP:
    """`shared` is an MLP that every row goes through, on its own rank."""

    def __init__(
        self,
        weights: ExpertWeights,
        config: ExpertConfig,
        layer: str,
        hidden: int,
        shared: Callable[[Tensor, Norm], Tensor] | None = None,
    ) -> None:
        self.backend = weights.backend
        self.dispatcher = weights.dispatcher
        self.config = config
        self.shared = shared
        # The families with sigmoid routing were trained with a router in float32.
        self.router = weights.router(layer, config.total, hidden, "f32" if config.sigmoid else None)
        if config.sigmoid:
            bias = weights.floats(f"{router_name(layer)}.e_score_correction_bias", (config.total,))
            self.bias = bias.astype(np.float32)
        experts = weights.experts(layer, config.total, hidden, config.size)
        self.gate_up = self.backend.make_group([gate_up for gate_up, _ in experts])
        self.down = self.backend.make_group([down for _, down in experts])

    def __call__(self, residual: Tensor, norm: Norm) -> Tensor:
        ops = self.backend
        config = self.config
        x = ops.norm(residual, norm)
        logits = ops.linear(x, self.router)
        if routing := config.sigmoid:
            choices, shares = ops.route_sigmoid(
                logits, config.active, config.renormalise, self.bias, routing.groups, routing.best_groups, routing.scale
            )
        else:
            choices, shares = ops.route(logits, config.active, config.renormalise)
        if self.shared:
            residual = self.shared(residual, norm)
        return ops.mix(self.dispatcher.run(x, choices, config.total, self._compute), shares, residual)

    def _compute(self, x: Tensor, rows: Ints, experts: Ints) -> Tensor:
        ops = self.backend
        return ops.grouped_linear(ops.grouped_linear(x, self.gate_up, experts, rows), self.down, experts)
