"""Gemma 4's assistant: a draft of a few small layers that attend to the target's KV, and have none of their own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tercel.backends.base import Batch, Floats, Ints, Tensor
from tercel.cache.groups import CacheLayout, CacheSpec
from tercel.core.errors import LoadError
from tercel.core.step import ModelInput
from tercel.layers.weights import Weights
from tercel.models.base import StepOutput
from tercel.models.causal_lm import CausalLM
from tercel.models.config import ModelConfig
from tercel.models.family import AssistantFamily
from tercel.models.gemma4 import GemmaLayerConfig, read_layers, text_settings
from tercel.models.settings import Settings, only, size


class Clusters(NamedTuple):
    """How an LM head groups its tokens."""

    total: int
    scored: int  # how many clusters each row scores


@dataclass(frozen=True, slots=True)
class GemmaAssistantConfig:
    vocab_size: int
    hidden_size: int
    target_hidden_size: int
    tied_embeddings: bool
    layers: tuple[GemmaLayerConfig, ...]
    clusters: Clusters | None

    def check_target(self, target: ModelConfig, folder: Path) -> None:
        def require(what: str, needed: object, found: object) -> None:
            if needed != found:
                raise LoadError(
                    f"the assistant in {folder} was made for another target: it needs {what} of {needed}, not {found}"
                )

        sources = _kv_sources(target)
        if not sources:
            raise LoadError(f"{folder} is an assistant for Gemma 4, not for {target.architecture}")
        require("a hidden size", self.target_hidden_size, target.hidden_size)
        require("a vocabulary", self.vocab_size, target.vocab_size)
        for layer in self.layers:
            needed = layer.cache
            kept = target.layers[sources[layer.layer_type]].cache if layer.layer_type in sources else None
            found = (kept.kv_heads, kept.head_dim) if isinstance(kept, CacheSpec) else None
            require(f"{layer.layer_type} KV heads and size", (needed.kv_heads, needed.head_dim), found)

    def build(self, weights: Weights, target: CausalLM, token_ids: Ints | None) -> "Assistant":
        return Assistant(weights, self, target, token_ids)


def parse(whole: Settings) -> GemmaAssistantConfig:
    text = whole["text_config"]
    only(text, "hidden_size_per_layer_input", 0)
    only(text, "enable_moe_block", False)
    only(text, "num_kv_shared_layers", text["num_hidden_layers"], 0, None)
    config = text_settings(whole | {"model_type": "gemma4_text"})
    config |= {"num_kv_shared_layers": text["num_hidden_layers"], "hidden_size_per_layer_input": 0}
    vocab_size = size(config, "vocab_size")
    clusters = None
    if whole.get("use_ordered_embeddings"):
        clusters = Clusters(size(whole, "num_centroids", 2048), size(whole, "centroid_intermediate_top_k", 32))
        if vocab_size % clusters.total or clusters.scored > clusters.total:
            raise LoadError("num_centroids must divide vocab_size, and be at least centroid_intermediate_top_k")
    return GemmaAssistantConfig(
        vocab_size=vocab_size,
        hidden_size=size(config, "hidden_size"),
        target_hidden_size=size(whole, "backbone_hidden_size"),
        tied_embeddings=bool(config["tie_word_embeddings"]),
        layers=tuple(read_layers(config)),
        clusters=clusters,
    )


class Assistant:
    """A `FrozenHead`. Its `hidden` output is for `logits`, and `features` is the state that a row's children read."""

    cache_layout = CacheLayout([])
    active_share = 1.0

    def __init__(
        self, weights: Weights, config: GemmaAssistantConfig, target: CausalLM, token_ids: Ints | None
    ) -> None:
        hidden = config.hidden_size
        self.backend = weights.backend
        self.target = target
        self.token_ids = token_ids
        self.vocab_size = target.vocab_size
        self.taps: tuple[int, ...] = (target.config.num_layers,)
        self.project_in = weights.matrix({"pre_projection": hidden}, 2 * config.target_hidden_size)
        sources = _kv_sources(target.config)
        places = target.config.cache_places
        self.layers = []
        for index, layer in enumerate(config.layers):
            source = sources[layer.layer_type]
            window = target.cache_layout.groups[places[source].group].window
            reader = _reading(layer, source, window)
            self.layers.append(reader.build(weights, f"model.layers.{index}", places[source]))
        self.norm = weights.norm("model.norm", hidden, config.layers[0].attention.norm_eps)
        self.project_out = weights.matrix({"post_projection": config.target_hidden_size}, hidden)
        head = "model.embed_tokens" if config.tied_embeddings else "lm_head"
        self.clustered_head = None
        if config.clusters is None:
            self.head = weights.matrix({head: config.vocab_size}, hidden, rows=token_ids)
        elif token_ids is None:
            self.clustered_head = _ClusteredHead(weights, config, config.clusters, head)
        else:
            raise LoadError(f"--speculative-token-map does not apply: {weights.origin} clusters its tokens")

    def forward(self, step: ModelInput, batches: Sequence[Batch]) -> StepOutput:
        ops = self.backend
        assert step.features is not None
        x = ops.linear(ops.concat([self.target.embed(step.token_ids()), step.features], 1), self.project_in)
        for layer in self.layers:
            x = layer.forward(x, batches, None, None)
        x = ops.norm(ops.take(x, step.output_rows), self.norm)
        return StepOutput(x, ops.linear(x, self.project_out))

    def logits(self, hidden: Tensor) -> Floats:
        return self.backend.to_numpy(self.project(hidden))

    def project(self, hidden: Tensor) -> Tensor:
        """Compute the logits, and leave them with the backend."""
        return self.clustered_head.project(hidden) if self.clustered_head else self.backend.linear(hidden, self.head)


class _ClusteredHead:
    """An LM head that scores only the tokens of a row's best clusters, much as a row chooses experts."""

    def __init__(self, weights: Weights, config: GemmaAssistantConfig, clusters: Clusters, name: str) -> None:
        ops = weights.backend
        ordering = weights.array("masked_embedding.token_ordering", (config.vocab_size,))
        if ordering.dtype.kind not in "iu" or not np.array_equal(np.sort(ordering), np.arange(config.vocab_size)):
            raise LoadError(f"the tensor token_ordering in {weights.origin} must name every token once")
        self.backend = ops
        cluster_tokens = ordering.astype(np.int64).reshape(clusters.total, -1)
        self.tokens = ops.make_array(cluster_tokens)
        self.unscored = ops.make_array(np.full((1, config.vocab_size), -np.inf, np.float32))
        self.scored = clusters.scored
        self.centroids = weights.matrix({"masked_embedding.centroids": clusters.total}, config.hidden_size)
        rows = weights.floats(f"{name}.weight", (config.vocab_size, config.hidden_size))
        self.heads = ops.make_group([ops.make_matrix([rows[tokens]], weights.format) for tokens in cluster_tokens])

    def project(self, hidden: Tensor) -> Tensor:
        ops = self.backend
        choices, _ = ops.route(ops.linear(hidden, self.centroids), self.scored, True)
        clusters = choices.ravel()
        rows = ops.arange(len(clusters)) // self.scored
        scores = ops.as_array(ops.grouped_linear(hidden, self.heads, clusters, rows))
        logits = self.unscored[0 * ops.arange(len(choices))]  # a copy for each row
        logits[rows[:, None], self.tokens[clusters]] = scores
        return ops.from_array(logits)


def _kv_sources(target: ModelConfig) -> dict[str, int]:
    """For each type of layer, the target's last layer of that type. Empty if the target is not Gemma 4."""
    return {
        layer.layer_type: index
        for index, layer in enumerate(target.layers)
        if isinstance(layer, GemmaLayerConfig) and layer.scalar  # Gemma 3 has the same layer, without the scalar
    }


def _reading(layer: GemmaLayerConfig, source: int, source_window: int | None) -> GemmaLayerConfig:
    """Make a layer read only the KV that the target's layer `source` has committed."""
    window = layer.attention.window
    if window and source_window:
        window = min(window, source_window)  # the target frees older KV
    if window:
        window += 1  # as in transformers, the window reaches that far back from the last committed token
    return replace(layer, attention=replace(layer.attention, window=window, kv_source=source, prefix_only=True))


ASSISTANT = AssistantFamily(frozenset({"pre_projection.weight", "post_projection.weight"}), parse)
