"""NEXTN: the multi-token-prediction layer that some checkpoints keep beside their model."""

from tercel.backends.base import Norm, Tensor
from tercel.layers.weights import Weights
from tercel.models.config import NextnNames
from tercel.models.eagle import Head, HeadConfig, Vocabulary


class NextnHead(Head):
    """A whole layer of the target's kind. It reads the target's final state, and mixes the token in at every step."""

    def __init__(self, weights: Weights, config: HeadConfig, vocabulary: Vocabulary, names: NextnNames) -> None:
        super().__init__(weights, config, vocabulary, state_norm=config.load_norm(weights, names.final_norm))
        self.projection = weights.matrix({names.projection: config.hidden_size}, 2 * config.hidden_size)
        self.embedding_norm = config.load_norm(weights, names.embedding_norm)
        self.hidden_norm = config.load_norm(weights, names.hidden_norm)
        self.input_norm = config.load_norm(weights, "layers.0.input_layernorm")

    def _first_input(self, embedded: Tensor, states: Tensor) -> tuple[Tensor, Norm | None, Tensor]:
        ops = self.backend
        joined = ops.concat([ops.norm(embedded, self.embedding_norm), ops.norm(states, self.hidden_norm)], 1)
        x = ops.linear(joined, self.projection)
        return x, self.input_norm, x
