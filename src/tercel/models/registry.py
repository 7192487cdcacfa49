"""The supported families."""

from collections.abc import Collection
from importlib import import_module
from typing import NamedTuple

from tercel.models.config import ModelConfig
from tercel.models.family import AssistantFamily, Family
from tercel.models.settings import Settings

# Files of this package, each with a `FAMILY`.
_FILES = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "granite_moe",
    "mixtral",
    "qwen3_moe",
    "deepseek_v3",
    "glm4_moe",
    "gemma4",
    "smollm3",
    "gemma3",
    "glm4_moe_lite",
    "gpt_oss",
    "granite",
    "ministral3",
    "mistral3",
    "phi3",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
)
_FAMILIES: list[Family] = [import_module(f"{__package__}.{name}").FAMILY for name in _FILES]
# And those with an `ASSISTANT`.
_ASSISTANT_FILES = ("gemma4_assistant",)
_ASSISTANTS: list[AssistantFamily] = [import_module(f"{__package__}.{name}").ASSISTANT for name in _ASSISTANT_FILES]


class Architecture(NamedTuple):
    name: str
    model_type: str
    family: Family

    def parse(self, config: Settings) -> ModelConfig:
        return self.family.parse(config | {"architectures": [self.name], "model_type": self.model_type})


ARCHITECTURES = [
    Architecture(name, model_type, family) for family in _FAMILIES for name, model_type in family.architectures.items()
]


def architecture_name(config: Settings) -> str:
    """What a config calls its model: the first of its `architectures`, or else its `model_type`."""
    names = config.get("architectures")
    if isinstance(names, list) and names:
        return str(names[0])
    return str(names or config.get("model_type"))


def find_architecture(config: Settings) -> Architecture | None:
    """The supported architecture that a config names, if any."""
    name = architecture_name(config)
    return next((entry for entry in ARCHITECTURES if name in (entry.name, entry.model_type)), None)


def find_assistant(tensors: Collection[str]) -> AssistantFamily | None:
    """The kind of assistant that has tensors of these names, if any."""
    return next((family for family in _ASSISTANTS if not family.own_tensors.isdisjoint(tensors)), None)
