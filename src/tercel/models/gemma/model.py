"""Gemma 4's text model. Sliding and full layers have heads of different shapes, so each kind has a KV store."""

import math
from collections.abc import Sequence

from tercel.backends.base import Batch, Floats, IndexList, Tensor
from tercel.core.errors import LoadError
from tercel.core.step import ModelInput
from tercel.layers.weights import Weights
from tercel.models.base import StepOutput
from tercel.models.causal_lm import CausalLM
from tercel.models.config import ModelConfig
from tercel.models.gemma.layer import GemmaLayer


class GemmaLM(CausalLM):
    def _load_layers(self, weights: Weights, config: ModelConfig) -> None:
        assert config.gemma
        self.gemma = config.gemma
        if not self.gemma.writers:
            raise LoadError(f"num_kv_shared_layers in {weights.origin} leaves no layer that writes KV")
        self.own_inputs = (
            _PerLayerInputs(weights, config, self.gemma.per_layer_size) if self.gemma.per_layer_size else None
        )
        self.stack = []
        for index, kind in enumerate(self.gemma.kinds):
            writer = index if index < self.gemma.writers else self.gemma.last_writer(kind.name)
            self.stack.append(GemmaLayer(weights, config, index, self.cache_layout.places[writer]))

    def forward(self, step: ModelInput, batches: Sequence[Batch]) -> StepOutput:
        ops = self.backend
        depth = len(self.stack)
        tokens = step.token_ids()
        x = self.embed(tokens)
        own_inputs = self.own_inputs(tokens, x) if self.own_inputs else [None] * depth
        taps_final = depth in step.taps
        tapped = {}
        for index, layer in enumerate(self.stack):
            if index in step.taps:
                tapped[index] = x
            keep = step.output_rows if index == depth - 1 and not taps_final else None
            x = layer(x, batches[layer.group], own_inputs[index], keep)
        x = tapped[depth] = ops.norm(x, self.norm)
        features = ops.concat([tapped[index] for index in step.taps], 1) if step.taps else None
        return StepOutput(ops.take(x, step.output_rows) if taps_final else x, features)

    def embed(self, tokens: IndexList) -> Tensor:
        return self.backend.scale(self.backend.embed(self.embedding, tokens), self.multipliers.embedding)

    def logits(self, hidden: Tensor) -> Floats:
        ops = self.backend
        cap = self.gemma.soft_cap
        logits = ops.linear(hidden, self.head)
        return ops.to_numpy(ops.soft_cap(logits, cap) if cap else logits)


class _PerLayerInputs:
    """The small models give each layer an embedding of its own, mixed with a projection of the common one."""

    def __init__(self, weights: Weights, config: ModelConfig, size: int) -> None:
        self.backend = weights.backend
        self.widths = [size] * config.layers
        self.hidden = config.hidden_size
        self.embedding = weights.matrix({"model.embed_tokens_per_layer": config.vocab_size}, sum(self.widths))
        self.projection = weights.matrix({"model.per_layer_model_projection": sum(self.widths)}, self.hidden)
        self.norm = weights.norm("model.per_layer_projection_norm", size, config.norm_eps)

    def __call__(self, tokens: IndexList, embedded: Tensor) -> list[Tensor]:
        ops = self.backend
        size = self.widths[0]
        projected = ops.scale(ops.linear(embedded, self.projection), 1 / math.sqrt(self.hidden))
        projected = ops.reshape(ops.norm(ops.reshape(projected, size), self.norm), sum(self.widths))
        own = ops.scale(ops.embed(self.embedding, tokens), math.sqrt(size))
        return ops.split(ops.scale(ops.add(projected, own), math.sqrt(0.5)), self.widths)
