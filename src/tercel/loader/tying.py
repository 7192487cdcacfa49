"""Whether a model's LM head is its embedding. The tensors overrule the config, as they do in transformers."""

from dataclasses import replace

import numpy as np

from tercel.loader.checkpoint import Checkpoint
from tercel.models.config import ModelConfig

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


def settle_tying(checkpoint: Checkpoint, config: ModelConfig) -> ModelConfig:
    """Return the config, untied if the checkpoint's LM head differs from its embedding.

    If the model stays tied, its checkpoint is changed to hold the matrix once, as the embedding.
    """
    tensors = checkpoint.tensors
    if not config.tied_embeddings or _HEAD not in tensors:
        return config
    if _EMBEDDING in tensors and not np.array_equal(tensors[_EMBEDDING].read(), tensors[_HEAD].read()):
        return replace(config, tied_embeddings=False)
    tensors.setdefault(_EMBEDDING, tensors.pop(_HEAD))
    return config
