"""The language model of every family: an embedding, the layers that its config lists, a norm and an LM head."""

from collections.abc import Sequence

from tercel.backends.base import Batch, Floats, IndexList, Ints, Tensor
from tercel.core.step import ModelInput
from tercel.layers.weights import Weights
from tercel.models.base import StepOutput
from tercel.models.config import ModelConfig


class CausalLM:
    def __init__(self, weights: Weights, config: ModelConfig, token_ids: Ints | None = None) -> None:
        """Load the model. `token_ids` cuts the output vocabulary down to those tokens."""
        hidden = config.hidden_size
        self.backend = weights.backend
        self.format = weights.format
        self.config = config
        self.vocab_size = config.vocab_size
        self.token_ids = token_ids
        self.cache_layout = config.cache_layout
        self.active_share = config.active_share
        self.head_name = "model.embed_tokens" if config.tied_embeddings else "lm_head"
        # The largest tensors load first, so that their temporary unpacked copies do not raise the peak of memory.
        self.embedding = weights.matrix({"model.embed_tokens": config.vocab_size}, hidden)
        self.head = self.embedding
        if not config.tied_embeddings or token_ids is not None:
            self.head = weights.matrix({self.head_name: config.vocab_size}, hidden, rows=token_ids)
        self.side_inputs = config.side_inputs.build(weights) if config.side_inputs else None
        self.layers = [
            layer.build(weights, f"model.layers.{index}", place)
            for index, (layer, place) in enumerate(zip(config.layers, config.cache_places, strict=True))
        ]
        self.norm = weights.norm("model.norm", hidden, config.norm_eps)

    def forward(self, step: ModelInput, batches: Sequence[Batch]) -> StepOutput:
        ops = self.backend
        depth = len(self.layers)
        tokens = step.token_ids()
        x = self.embed(tokens)
        side_inputs = self.side_inputs.forward(tokens, x) if self.side_inputs else [None] * depth
        taps_final = depth in step.taps
        last_keep = None if taps_final else step.output_rows
        tapped = {}
        for index, layer in enumerate(self.layers):
            if index in step.taps:
                tapped[index] = self._scaled(x, self.config.tap_scale)
            x = layer.forward(x, batches, last_keep if index == depth - 1 else None, side_inputs[index])
        x = ops.norm(x, self.norm)
        tapped[depth] = x
        features = ops.concat([tapped[index] for index in step.taps], 1) if step.taps else None
        return StepOutput(ops.take(x, step.output_rows) if taps_final else x, features)

    def embed(self, tokens: IndexList) -> Tensor:
        return self._scaled(self.backend.embed(self.embedding, tokens), self.config.embedding_scale)

    def logits(self, hidden: Tensor) -> Floats:
        return self.backend.to_numpy(self.project(hidden))

    def project(self, hidden: Tensor) -> Tensor:
        """Compute the logits, and leave them with the backend."""
        cap = self.config.logit_cap
        logits = self.backend.linear(self._scaled(hidden, self.config.logit_scale), self.head)
        return self.backend.soft_cap(logits, cap) if cap else logits

    def _scaled(self, x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else self.backend.scale(x, factor)
