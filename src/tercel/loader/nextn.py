"""NEXTN: the multi-token-prediction layer that DeepSeek-V3 and GLM-4 MoE keep after their last layer."""

import re
from dataclasses import replace

from tercel.backends.base import Ints, Norm, Tensor
from tercel.core.errors import LoadError
from tercel.layers.weights import Weights
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.eagle.loading import borrow_head
from tercel.loader.weights import CheckpointWeights
from tercel.models.causal_lm import CausalLM
from tercel.models.config import ModelConfig
from tercel.models.eagle import Head, HeadConfig, Vocabulary

_FAMILIES = ("deepseek_v3", "glm4_moe")
_MARK = re.compile(r"(model\.layers\.(\d+)\.)(?:eh_proj|enorm|hnorm)\.weight")
_COPIES = ("embed_tokens.weight", "shared_head.head.weight")  # of the target's tensors


class NextnHead(Head):
    """A whole layer of the target's kind. It reads the target's final state, and mixes the token in at every step."""

    def __init__(self, weights: Weights, config: HeadConfig, vocabulary: Vocabulary) -> None:
        hidden = config.decoder.hidden_size
        super().__init__(weights, config, vocabulary, hidden)
        self.projection = weights.matrix({"layers.0.eh_proj": hidden}, 2 * hidden)
        self.embedding_norm, self.hidden_norm, self.input_norm, self.state_norm = (
            self._norm(weights, f"layers.0.{name}")
            for name in ("enorm", "hnorm", "input_layernorm", "shared_head.norm")
        )

    def _first_input(self, embedded: Tensor, states: Tensor) -> tuple[Tensor, Norm | None, Tensor]:
        ops = self.backend
        joined = ops.concat([ops.norm(embedded, self.embedding_norm), ops.norm(states, self.hidden_norm)], 1)
        x = ops.linear(joined, self.projection)
        return x, self.input_norm, x


def split_nextn(checkpoint: Checkpoint) -> Checkpoint | None:
    """Take such layers out of a checkpoint, and return the first as `layers.0`. It serves every draft step.

    Only the tensors tell: many checkpoints have lost the layer that their config still counts.
    """
    prefixes = {int(found[2]): found[1] for name in checkpoint.tensors if (found := _MARK.fullmatch(name))}
    if not prefixes:
        return None
    first = prefixes[min(prefixes)]
    layers = checkpoint.split_off(lambda name: name.startswith(tuple(prefixes.values())))
    layer = layers.split_off(lambda name: name.startswith(first) and not name.endswith(_COPIES))
    layer.rename(lambda name: name.replace(first, "layers.0."))
    return layer


def nextn_config(target: ModelConfig) -> ModelConfig:
    if target.family not in _FAMILIES or target.experts is None:
        raise LoadError(f"a NEXTN layer drafts for DeepSeek-V3 and GLM-4 MoE, not for {target.architecture}")
    return replace(target, layers=1, windows=(None,), experts=replace(target.experts, layers=(0,)))


def load_nextn(
    weights: CheckpointWeights, target: CausalLM, target_checkpoint: Checkpoint, token_ids: Ints | None
) -> NextnHead:
    config = HeadConfig(nextn_config(target.config), (target.config.layers,), target.config.hidden_size, fc_bias=False)
    lm_head = borrow_head(target, target_checkpoint, weights.format, token_ids)
    head = NextnHead(weights, config, Vocabulary(target.embedding, lm_head, token_ids))
    weights.finish()
    return head
