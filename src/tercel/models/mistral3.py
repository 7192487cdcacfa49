"""Mistral 3: the text part of a multimodal model, which is a Ministral 3 or a Mistral."""

from tercel.core.errors import LoadError
from tercel.models import ministral3, mistral
from tercel.models.common import read_text_config
from tercel.models.config import ModelConfig
from tercel.models.family import Family
from tercel.models.settings import Settings

_PARSERS = {"ministral3": ministral3.parse, "mistral": mistral.parse}


def parse(whole: Settings) -> ModelConfig:
    config = read_text_config(whole, {"tie_word_embeddings": True})
    kind = whole["text_config"].get("model_type", "mistral")
    if kind not in _PARSERS:
        raise LoadError(f"the model_type {kind!r} in text_config is not supported; {' and '.join(_PARSERS)} are")
    return _PARSERS[kind](config)


FAMILY = Family({"Mistral3ForConditionalGeneration": "mistral3"}, parse)
