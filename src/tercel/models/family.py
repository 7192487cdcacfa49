"""What a family's file provides, as its `FAMILY`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tercel.models.config import ModelConfig
from tercel.models.settings import Settings
from tercel.models.tensors import Tensors


@dataclass(frozen=True, slots=True)
class Family:
    architectures: Mapping[str, str]  # each name in a config's `architectures`, and its `model_type`
    parse: Callable[[Settings], ModelConfig]  # reads config.json, in which those two keys are always set
    map_tensors: Callable[[Tensors], Tensors] = dict  # brings a checkpoint's tensors to the names that layers use
