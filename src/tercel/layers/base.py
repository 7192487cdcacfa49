"""What every kind of layer offers. A layer's config answers all questions that come before its weights are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from tercel.backends.base import Batch, IndexList, Norm, Tensor
from tercel.cache.groups import CachePlace, LayerCache
from tercel.layers.weights import Weights


class Operation(Enum):
    """Something that a layer computes, and that tensor parallelism may not support. Error messages use the values."""

    ATTENTION = "attention"
    PARTIAL_ROTARY = "partly rotated attention"
    SCORE_SCALE = "a scale on attention scores"
    VALUE_NORM = "a norm on attention values"
    KEYS_AS_VALUES = "one projection for keys and values"
    SHARED_KV = "KV shared between layers"
    OUTPUT_GATE = "a gate on the output of attention"
    SINKS = "attention sinks"
    QUERY_SCALING = "queries scaled by their position"
    LATENT_ATTENTION = "latent attention"
    DELTA_NET = "recurrent delta-net layers"
    SWIGLU = "SwiGLU"
    GEGLU = "GeGLU"
    CLAMPED_SWIGLU = "clamped SwiGLU"
    EXPERT_BIAS = "biases on experts"
    SOFTMAX_ROUTING = "softmax routing"
    SIGMOID_ROUTING = "sigmoid routing"
    SHARED_GATE = "a gate on the shared expert"
    SOFT_CAP = "a soft cap on logits"


@dataclass(frozen=True, slots=True)
class WeightCount:
    """The number of weights in some matrices."""

    active: int  # those that a single row reads
    idle: int = 0  # those of the experts that the row does not choose

    def __add__(self, other: "WeightCount") -> "WeightCount":
        return WeightCount(self.active + other.active, self.idle + other.idle)


class PartConfig(Protocol):
    """The config of a layer, or of a part of one. It is a frozen dataclass, whose fields enter the fingerprint."""

    @property
    def operations(self) -> set[Operation]: ...

    @property
    def weight_count(self) -> WeightCount: ...


class CachingConfig(PartConfig, Protocol):
    """The config of something that looks at earlier tokens."""

    @property
    def cache(self) -> LayerCache:
        """The kind and shape of the cache that it reads."""

    @property
    def kv_source(self) -> int | None:
        """The earlier layer whose cache it reads. None if it writes a cache of its own."""


class Mixer(Protocol):
    """The part of a layer that mixes tokens, such as attention."""

    def forward(
        self, x: Tensor, norm: Norm | None, residual: Tensor | None, batch: Batch, keep: IndexList | None
    ) -> Tensor:
        """Return residual + mixer(norm(x)). Every row writes to the cache, but only the rows in `keep` go on.

        So in a prefill, the last layer computes only the rows whose logits are wanted. Without `keep`, all rows go on.
        """


class MixerConfig(CachingConfig, Protocol):
    def build(self, weights: Weights, layer: str, place: CachePlace, after_norm: str | None) -> Mixer:
        """Load the mixer of the layer of this name. `after_norm` is as in `Weights.matrix`."""


class FeedForward(Protocol):
    """The part of a layer that takes each row by itself: an MLP, or a mixture of experts."""

    def forward(self, x: Tensor, norm: Norm, residual: Tensor) -> Tensor:
        """Return residual + mlp(norm(x))."""


class FeedForwardConfig(PartConfig, Protocol):
    def build(self, weights: Weights, name: str, after_norm: str | None) -> FeedForward: ...


class Layer(Protocol):
    def forward(self, x: Tensor, batches: Sequence[Batch], keep: IndexList | None, side_input: Tensor | None) -> Tensor:
        """Return the next residual stream, of the rows in `keep` or of all. There is one batch for each cache group."""


class LayerConfig(CachingConfig, Protocol):
    def build(self, weights: Weights, name: str, place: CachePlace) -> Layer:
        """Load the layer. `place` is the part of the cache that it writes, or only reads."""


class SideInputs(Protocol):
    """What a model's layers read beside the residual stream. It is computed once in each pass."""

    def forward(self, tokens: IndexList, embedded: Tensor) -> Sequence[Tensor]:
        """Return one tensor for each layer."""


class SideInputsConfig(Protocol):
    def build(self, weights: Weights) -> SideInputs: ...
