"""A language model: an embedding, decoder layers and an LM head. Only Gemma needs more."""

from collections.abc import Sequence
from dataclasses import replace

from tercel.backends.base import Batch, Floats, Ints, Tensor
from tercel.core.step import ModelInput
from tercel.layers.weights import Weights
from tercel.models.base import StepOutput
from tercel.models.config import ModelConfig
from tercel.models.decoder import DecoderLayer, PagedDecoder


class CausalLM(PagedDecoder):
    def __init__(self, weights: Weights, config: ModelConfig, token_ids: Ints | None = None) -> None:
        super().__init__(weights, config)
        # The residual stream is kept divided by its multiplier, so that layers add to it with no multiplication.
        # Only norms read it, and they give the same result once their epsilon is scaled to match.
        self.multipliers = config.multipliers
        config = replace(config, norm_eps=config.norm_eps / self.multipliers.residual**2)
        hidden = config.hidden_size
        eps = config.norm_eps
        self.token_ids = token_ids
        self.format = weights.format
        self.head_name = "model.embed_tokens" if config.tied_embeddings else "lm_head"
        # The largest tensors load first, while their unpacked copies add nothing to the peak.
        self.embedding = weights.matrix({"model.embed_tokens": config.vocab_size}, hidden)
        self.head = self.embedding
        if not config.tied_embeddings or token_ids is not None:
            self.head = weights.matrix({self.head_name: config.vocab_size}, hidden, rows=token_ids)
        self._load_layers(weights, config)
        self.norm = weights.norm("model.norm", hidden, eps)

    def _load_layers(self, weights: Weights, config: ModelConfig) -> None:
        hidden = config.hidden_size
        eps = config.norm_eps
        names = [f"model.layers.{index}" for index in range(config.layers)]
        self.layers = [
            (weights.norm(f"{name}.input_layernorm", hidden, eps), DecoderLayer(weights, config, name, index))
            for index, name in enumerate(names)
        ]

    def forward(self, step: ModelInput, batches: Sequence[Batch]) -> StepOutput:
        ops = self.backend
        depth = len(self.layers)
        multipliers = self.multipliers
        x = self._scaled(ops.embed(self.embedding, step.token_ids()), multipliers.embedding / multipliers.residual)
        taps_final = depth in step.taps
        tapped = {}
        for index, (norm, layer) in enumerate(self.layers):
            if index in step.taps:
                tapped[index] = self._scaled(x, multipliers.residual)
            x = layer(x, norm, x, batches, step.output_rows if index == depth - 1 and not taps_final else None)
        x = tapped[depth] = ops.norm(x, self.norm)
        features = ops.concat([tapped[index] for index in step.taps], 1) if step.taps else None
        return StepOutput(ops.take(x, step.output_rows) if taps_final else x, features)

    def logits(self, hidden: Tensor) -> Floats:
        return self.backend.to_numpy(self.project(hidden))

    def project(self, hidden: Tensor) -> Tensor:
        """The logits, left with the backend."""
        return self.backend.linear(self._scaled(hidden, self.multipliers.logits), self.head)

    def _scaled(self, x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else self.backend.scale(x, factor)
