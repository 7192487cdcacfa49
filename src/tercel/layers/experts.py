"""The mixture of experts: a router chooses a few small MLPs for each row."""

from dataclasses import dataclass

import numpy as np

from tercel.backends.base import Indices, Norm, Tensor
from tercel.layers.base import Operation, WeightCount
from tercel.layers.mlp import MLP, MLPConfig
from tercel.layers.sharding import WHOLE
from tercel.layers.weights import Weights


@dataclass(frozen=True, slots=True)
class SigmoidRouting:
    """The options of `Backend.route_sigmoid`."""

    groups: int
    best_groups: int
    scale: float


@dataclass(frozen=True, slots=True)
class Clamp:
    """The options of `Backend.clamped_swiglu`."""

    limit: float
    alpha: float


@dataclass(frozen=True, slots=True)
class ExpertsConfig:
    expert: MLPConfig  # each of them
    total: int
    active: int  # for each row
    renormalise: bool = True  # the shares of a row's experts sum to 1
    sigmoid: SigmoidRouting | None = None  # by default, shares are a softmax
    shared: MLPConfig | None = None  # an MLP that every row goes through, beside its experts
    shared_gate: bool = False  # the result of `shared` is multiplied by the sigmoid of one further output
    clamp: Clamp | None = None  # on the experts' SwiGLU
    bias: bool = False  # on the router, and on the experts' matrices

    @property
    def operations(self) -> set[Operation]:
        routing = Operation.SIGMOID_ROUTING if self.sigmoid else Operation.SOFTMAX_ROUTING
        uses = {
            routing: True,
            Operation.SHARED_GATE: self.shared_gate,
            Operation.CLAMPED_SWIGLU: self.clamp is not None,
            Operation.EXPERT_BIAS: self.bias,
        }
        own = {operation for operation, used in uses.items() if used}
        return own | self.expert.operations | (self.shared.operations if self.shared else set())

    @property
    def weight_count(self) -> WeightCount:
        each = self.expert.weight_count.active
        routers = (self.total + self.shared_gate) * self.expert.hidden_size
        routed = WeightCount(routers + self.active * each, idle=(self.total - self.active) * each)
        return routed + self.shared.weight_count if self.shared else routed

    def build(self, weights: Weights, name: str, after_norm: str | None) -> "MixtureOfExperts":
        return MixtureOfExperts(weights, self, name)


class Experts:
    """The routed experts of one layer, wherever the dispatcher keeps them."""

    def __init__(self, weights: Weights, config: ExpertsConfig, name: str) -> None:
        expert = config.expert
        self.backend = weights.backend
        self.dispatcher = weights.dispatcher
        self.total = config.total
        self.active = config.active
        self.gelu = expert.gelu
        self.clamp = config.clamp
        gated = not (expert.gelu or config.clamp)  # a gated matrix applies SiLU by itself
        own = weights.experts(name, config.total, expert.hidden_size, expert.size, gated=gated)
        self.gate_up = self.backend.make_group([matrices.gate_up for matrices in own])
        self.down = self.backend.make_group([matrices.down for matrices in own])
        self.gate_up_biases = None
        self.down_biases = None
        if config.bias:
            assert not gated  # the biases come before the activation
            self.gate_up_biases = self._own_biases(weights, f"{name}.experts.gate_up_proj_bias", 2 * expert.size)
            self.down_biases = self._own_biases(weights, f"{name}.experts.down_proj_bias", expert.hidden_size)

    def forward(self, x: Tensor, choices: Indices) -> Tensor:
        """Return one unweighted result for each entry of `choices`, which is [rows, k]."""
        return self.dispatcher.run(x, choices, self.total, self._compute)

    def _compute(self, x: Tensor, rows: Indices | None, experts: Indices) -> Tensor:
        ops = self.backend
        if rows is None:  # the backend makes the row numbers, since a CUDA graph cannot upload them
            rows = ops.arange(len(experts)) // self.active
        inner = ops.grouped_linear(x, self.gate_up, experts, rows)
        if self.gate_up_biases is not None:
            inner = ops.add(inner, ops.take(self.gate_up_biases, experts))
        if self.gelu:
            inner = ops.geglu(inner)
        elif self.clamp:
            inner = ops.clamped_swiglu(inner, self.clamp.limit, self.clamp.alpha)
        results = ops.grouped_linear(inner, self.down, experts)
        return results if self.down_biases is None else ops.add(results, ops.take(self.down_biases, experts))

    def _own_biases(self, weights: Weights, name: str, outputs: int) -> Tensor:
        """Load one row for each of this rank's experts."""
        own = self.dispatcher.own_experts(self.total)
        biases = weights.floats(name, (self.total, outputs))
        return self.backend.from_numpy(biases[own.start : own.stop].astype(np.float32))


class MixtureOfExperts:
    def __init__(self, weights: Weights, config: ExpertsConfig, name: str) -> None:
        hidden = config.expert.hidden_size
        self.backend = weights.backend
        self.config = config
        # Every rank holds the whole shared MLP, so no rows travel between ranks for it.
        self.shared = MLP(weights, config.shared, f"{name}.shared_experts", WHOLE) if config.shared else None
        self.shared_gate = None
        if config.shared_gate:  # too small to be worth quantising
            gate = weights.floats(f"{name}.shared_expert_gate.weight", (1, hidden))
            self.shared_gate = self.backend.make_matrix([gate], "f32")
        if config.bias:
            self.router = weights.matrix({f"{name}.gate": config.total}, hidden, bias=True)
        else:  # models with sigmoid routing were trained with a router in float32
            self.router = weights.router(name, config.total, hidden, "f32" if config.sigmoid else None)
        if config.sigmoid:
            bias = weights.floats(f"{name}.gate.e_score_correction_bias", (config.total,))
            self.bias = self.backend.make_array(bias.astype(np.float32))
        self.experts = Experts(weights, config, name)

    def forward(self, x: Tensor, norm: Norm, residual: Tensor) -> Tensor:
        ops = self.backend
        config = self.config
        routing = config.sigmoid
        normed = ops.norm(x, norm)
        logits = ops.linear(normed, self.router)
        if routing:
            choices, shares = ops.route_sigmoid(
                logits, config.active, config.renormalise, self.bias, routing.groups, routing.best_groups, routing.scale
            )
        else:
            choices, shares = ops.route(logits, config.active, config.renormalise)
        if self.shared and self.shared_gate is not None:
            gated = ops.sigmoid_gate(self.shared.forward(x, norm, None), ops.linear(normed, self.shared_gate))
            residual = ops.add(residual, gated)
        elif self.shared:
            residual = self.shared.forward(x, norm, residual)
        return ops.mix(self.experts.forward(normed, choices), shares, residual)
