"""What a family's file provides, as its `FAMILY`, and an assistant's file, as its `ASSISTANT`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from tercel.backends.base import Ints
from tercel.layers.weights import Weights
from tercel.models.base import FrozenHead
from tercel.models.causal_lm import CausalLM
from tercel.models.config import ModelConfig
from tercel.models.settings import Settings
from tercel.models.tensors import Tensors


class EagleLayerStyle(NamedTuple):
    """The layers of an EAGLE head that is built from a family's. The defaults are Llama's."""

    default_head_dim: int | None = None
    head_norms: bool = False
    reads_mlp_bias: bool = True  # whether the config's `mlp_bias` counts


LLAMA_STYLE = EagleLayerStyle()


@dataclass(frozen=True, slots=True)
class Family:
    architectures: Mapping[str, str]  # each name in a config's `architectures`, and its `model_type`
    parse: Callable[[Settings], ModelConfig]  # reads config.json, in which those two keys are always set
    map_tensors: Callable[[Tensors, ModelConfig], Tensors] | None = None  # brings them to the names that layers use
    eagle_style: EagleLayerStyle = LLAMA_STYLE


class AssistantConfig(Protocol):
    def check_target(self, target: ModelConfig, folder: Path) -> None:
        """Refuse a target that the assistant in `folder` was not made for."""

    def build(self, weights: Weights, target: CausalLM, token_ids: Ints | None) -> FrozenHead:
        """Load the assistant. `token_ids` cuts its output vocabulary down to those tokens."""


@dataclass(frozen=True, slots=True)
class AssistantFamily:
    """A kind of draft that attends to its target's KV."""

    own_tensors: frozenset[str]  # a checkpoint with any of these is of this kind
    parse: Callable[[Settings], AssistantConfig]  # reads config.json
