"""The gated delta net: a mixer that keeps a state of fixed size in place of KV. `RecurrentBackend` has its formulas."""

from dataclasses import dataclass

import numpy as np

from tercel.backends.base import Batch, Floats, IndexList, Norm, Tensor
from tercel.backends.recurrent import DeltaNetSpec, StateSpec, recurrent
from tercel.cache.groups import CachePlace
from tercel.layers.base import Operation, WeightCount
from tercel.layers.weights import Weights


@dataclass(frozen=True, slots=True)
class DeltaNetConfig:
    hidden_size: int
    state: StateSpec
    norm_eps: float

    @property
    def cache(self) -> StateSpec:
        return self.state

    @property
    def kv_source(self) -> None:
        return None

    @property
    def operations(self) -> set[Operation]:
        return {Operation.DELTA_NET}

    @property
    def weight_count(self) -> WeightCount:
        return WeightCount(self.hidden_size * (self.state.channels + 2 * self.width + 2 * self.state.value_heads))

    @property
    def width(self) -> int:
        """Of all value heads together."""
        return self.state.value_heads * self.state.value_dim

    def build(self, weights: Weights, layer: str, place: CachePlace, after_norm: str | None) -> "GatedDeltaNet":
        return GatedDeltaNet(weights, self, f"{layer}.linear_attn", place, after_norm)


class GatedDeltaNet:
    def __init__(
        self, weights: Weights, config: DeltaNetConfig, name: str, place: CachePlace, after_norm: str | None
    ) -> None:
        hidden = config.hidden_size
        state = config.state
        self.backend = weights.backend
        self.recurrent = recurrent(weights.backend)
        qkvz = {f"{name}.in_proj_qkv": state.channels, f"{name}.in_proj_z": config.width}
        self.qkvz = weights.matrix(qkvz, hidden, after_norm=after_norm)
        # A matrix of their own, since they stay in floats when the rest is quantised.
        ba = {f"{name}.in_proj_b": state.value_heads, f"{name}.in_proj_a": state.value_heads}
        self.ba = weights.matrix(ba, hidden, after_norm=after_norm)
        self.delta_net = self.recurrent.make_delta_net(_delta_net_spec(weights, config, name, place))
        self.output = weights.matrix({f"{name}.out_proj": hidden}, config.width)

    def forward(
        self, x: Tensor, norm: Norm | None, residual: Tensor | None, batch: Batch, keep: IndexList | None
    ) -> Tensor:
        ops = self.backend
        qkvz = ops.linear(x, self.qkvz, norm)
        mixed = self.recurrent.delta_net(qkvz, ops.linear(x, self.ba, norm), self.delta_net, batch)
        if keep is not None:
            mixed = ops.take(mixed, keep)
            residual = None if residual is None else ops.take(residual, keep)
        return ops.linear(mixed, self.output, None, residual)


def _delta_net_spec(weights: Weights, config: DeltaNetConfig, name: str, place: CachePlace) -> DeltaNetSpec:
    state = config.state

    def read(tensor: str, *shape: int) -> Floats:
        return weights.floats(f"{name}.{tensor}", shape).astype(np.float32)

    return DeltaNetSpec(
        layer=place.layer,
        state=state,
        convolution=read("conv1d.weight", state.channels, 1, state.taps).reshape(state.channels, state.taps),
        a_log=read("A_log", state.value_heads),
        dt_bias=read("dt_bias", state.value_heads),
        norm_weight=read("norm.weight", state.value_dim),
        norm_eps=config.norm_eps,
    )
