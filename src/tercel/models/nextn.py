"""NEXTN: the multi-token-prediction layer that some checkpoints keep after their last layer."""

from tercel.backends.base import Norm, Tensor
from tercel.layers.weights import Weights
from tercel.models.eagle import Head, HeadConfig, Vocabulary


class NextnHead(Head):
    """A whole layer of the target's kind. It reads the target's final state, and mixes the token in at every step."""

    def __init__(self, weights: Weights, config: HeadConfig, vocabulary: Vocabulary) -> None:
        super().__init__(weights, config, vocabulary, state_norm=config.load_norm(weights, "layers.0.shared_head.norm"))
        self.projection = weights.matrix({"layers.0.eh_proj": config.hidden_size}, 2 * config.hidden_size)
        self.embedding_norm = config.load_norm(weights, "layers.0.enorm")
        self.hidden_norm = config.load_norm(weights, "layers.0.hnorm")
        self.input_norm = config.load_norm(weights, "layers.0.input_layernorm")

    def _first_input(self, embedded: Tensor, states: Tensor) -> tuple[Tensor, Norm | None, Tensor]:
        ops = self.backend
        joined = ops.concat([ops.norm(embedded, self.embedding_norm), ops.norm(states, self.hidden_norm)], 1)
        x = ops.linear(joined, self.projection)
        return x, self.input_norm, x
