"""A model's shape: all that is known of it before its weights are read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tercel.cache.groups import CacheLayout, CachePlace
from tercel.layers.base import LayerConfig, Operation, SideInputsConfig, WeightCount
from tercel.layers.decoder import DecoderLayerConfig


@dataclass(frozen=True, slots=True)
class NextnNames:
    """What a family calls the parts around its NEXTN layer, which itself is `layers.0`. The defaults are DeepSeek's."""

    embedding_norm: str = "layers.0.enorm"
    hidden_norm: str = "layers.0.hnorm"
    projection: str = "layers.0.eh_proj"
    final_norm: str = "layers.0.shared_head.norm"


@dataclass(frozen=True, slots=True)
class ModelConfig:
    architecture: str
    model_type: str
    vocab_size: int
    hidden_size: int
    context_length: int
    norm_eps: float  # of the final norm
    tied_embeddings: bool
    layers: tuple[LayerConfig, ...]
    embedding_scale: float = 1.0
    tap_scale: float = 1.0  # on the residual stream, where a draft head reads it
    logit_scale: float = 1.0
    logit_cap: float | None = None  # as in `Backend.soft_cap`
    side_inputs: SideInputsConfig | None = None
    nextn_layer: DecoderLayerConfig | None = None  # the multi-token-prediction layer that a checkpoint may include
    nextn_names: NextnNames = field(default_factory=NextnNames)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def cache_layout(self) -> CacheLayout:
        return cache_layout(self.layers)

    @property
    def cache_places(self) -> list[CachePlace]:
        """For each layer, the part of the cache that it writes, or only reads."""
        written = iter(self.cache_layout.places)
        places: list[CachePlace] = []
        for layer in self.layers:
            places.append(next(written) if layer.kv_source is None else places[layer.kv_source])
        return places

    @property
    def active_share(self) -> float:
        return active_share(self.layers, self.vocab_size * self.hidden_size)

    def operations_beyond(self, supported: Iterable[Operation]) -> list[Operation]:
        """The operations that the model or its own draft layer uses, and that are not among `supported`."""
        used = {Operation.SOFT_CAP} if self.logit_cap else set()
        for layer in filter(None, (*self.layers, self.nextn_layer)):
            used |= layer.operations
        used -= set(supported)
        return [operation for operation in Operation if operation in used]


def cache_layout(layers: Sequence[LayerConfig]) -> CacheLayout:
    """Group the layers that write to the cache."""
    return CacheLayout([layer.cache for layer in layers if layer.kv_source is None])


def active_share(layers: Sequence[LayerConfig], lm_head_elements: int) -> float:
    """The share of the weights in the layers and the LM head that a single row reads."""
    count = sum((layer.weight_count for layer in layers), WeightCount(lm_head_elements))
    return count.active / (count.active + count.idle)
