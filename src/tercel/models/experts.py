"""The MLP of a mixture of experts, and the seam at which its rows may travel to other ranks.

Whatever the layout on disk, a `Checkpoint` lists expert i of a layer as `<layer>.mlp.experts.<i>.gate_proj.weight`,
`up_proj` and `down_proj`, and the router as `<layer>.mlp.gate.weight` (see expert_layouts.py). So a tensor belongs to a
routed expert exactly when its name contains ".experts.", and reading it reads no other expert.
"""

from collections.abc import Callable

import numpy as np

from tercel.backends.base import Indices, Norm, Tensor
from tercel.layers.weights import Weights
from tercel.models.config import ExpertConfig


class ExpertMLP:
    """`shared` is an MLP that every row goes through, on its own rank."""

    def __init__(
        self,
        weights: Weights,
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
            bias = weights.floats(f"{layer}.mlp.gate.e_score_correction_bias", (config.total,))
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

    def _compute(self, x: Tensor, rows: Indices, experts: Indices) -> Tensor:
        ops = self.backend
        return ops.grouped_linear(ops.grouped_linear(x, self.gate_up, experts, rows), self.down, experts)
