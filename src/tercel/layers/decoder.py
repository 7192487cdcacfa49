"""The usual decoder layer: a mixer and an MLP, each after a norm, and each added to the residual stream."""

from collections.abc import Sequence
from dataclasses import dataclass

from tercel.backends.base import Batch, IndexList, Tensor
from tercel.cache.groups import CachePlace, LayerCache
from tercel.layers.base import FeedForwardConfig, MixerConfig, Operation, WeightCount
from tercel.layers.weights import Weights


@dataclass(frozen=True, slots=True)
class DecoderLayerConfig:
    hidden_size: int
    norm_eps: float
    mixer: MixerConfig
    mlp: FeedForwardConfig

    @property
    def cache(self) -> LayerCache:
        return self.mixer.cache

    @property
    def kv_source(self) -> int | None:
        return self.mixer.kv_source

    @property
    def operations(self) -> set[Operation]:
        return self.mixer.operations | self.mlp.operations

    @property
    def weight_count(self) -> WeightCount:
        return self.mixer.weight_count + self.mlp.weight_count

    def build(self, weights: Weights, name: str, place: CachePlace) -> "DecoderLayer":
        return DecoderLayer(weights, self, name, place)


class DecoderLayer:
    def __init__(self, weights: Weights, config: DecoderLayerConfig, name: str, place: CachePlace) -> None:
        mixer_norm = f"{name}.input_layernorm"
        mlp_norm = f"{name}.post_attention_layernorm"
        self.group = place.group
        self.mixer_norm = weights.norm(mixer_norm, config.hidden_size, config.norm_eps)
        self.mixer = config.mixer.build(weights, name, place, after_norm=mixer_norm)
        self.mlp_norm = weights.norm(mlp_norm, config.hidden_size, config.norm_eps)
        self.mlp = config.mlp.build(weights, f"{name}.mlp", after_norm=mlp_norm)

    def forward(self, x: Tensor, batches: Sequence[Batch], keep: IndexList | None, side_input: Tensor | None) -> Tensor:
        x = self.mixer.forward(x, self.mixer_norm, x, batches[self.group], keep)
        return self.mlp.forward(x, self.mlp_norm, x)
