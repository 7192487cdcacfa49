"""Gemma 4's assistant: a few small layers that attend to the target's KV, and have none of their own."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tercel.backends.base import Batch, Floats, Ints, Tensor
from tercel.cache.groups import CacheLayout
from tercel.core.errors import LoadError
from tercel.core.step import ModelInput
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import naming, parse_config
from tercel.loader.hub import read_json
from tercel.loader.weights import CheckpointWeights
from tercel.models.base import StepOutput
from tercel.models.config import ModelConfig
from tercel.models.gemma.layer import GemmaLayer
from tercel.models.gemma.model import GemmaLM
from tercel.models.settings import only, size


@dataclass(frozen=True, slots=True)
class AssistantConfig:
    decoder: ModelConfig
    clusters: tuple[int, int] | None  # of tokens: how many there are, and how many a row scores


def is_assistant(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.tensors.keys() & {"pre_projection.weight", "post_projection.weight"})


def read_assistant_config(folder: Path, target: ModelConfig) -> AssistantConfig:
    path = folder / "config.json"
    clusters = None
    config = read_json(path)
    with naming(path):
        text = config["text_config"]
        only(text, "hidden_size_per_layer_input", 0)
        only(text, "enable_moe_block", False)
        only(text, "num_kv_shared_layers", text["num_hidden_layers"], 0, None)
        text = text | {"num_kv_shared_layers": text["num_hidden_layers"], "hidden_size_per_layer_input": 0}
        backbone_size = size(config, "backbone_hidden_size")
        if config.get("use_ordered_embeddings"):
            clusters = size(config, "num_centroids", 2048), size(config, "centroid_intermediate_top_k", 32)
            if text["vocab_size"] % clusters[0] or clusters[1] > clusters[0]:
                raise LoadError("num_centroids must divide vocab_size, and be at least centroid_intermediate_top_k")
    decoder = parse_config(config | {"text_config": text}, "gemma4_text", path)
    assert decoder.gemma
    if target.gemma is None:
        raise LoadError(f"{folder} is an assistant for Gemma 4, not for {target.architecture}")
    theirs = {kind.name: (kind.kv_heads, kind.head_dim) for kind in target.gemma.kinds}
    for what, needed, found in (
        ("a hidden size", backbone_size, target.hidden_size),
        ("a vocabulary", decoder.vocab_size, target.vocab_size),
        *((f"{k.name} KV heads and size", (k.kv_heads, k.head_dim), theirs.get(k.name)) for k in decoder.gemma.kinds),
    ):
        if needed != found:
            raise LoadError(
                f"the assistant in {folder} was made for another target: it needs {what} of {needed}, not {found}"
            )
    for kind in decoder.gemma.kinds:
        kept = target.gemma.kinds[target.gemma.last_writer(kind.name)].window
        if kind.window and kept and kind.window > kept:  # the target frees the KV behind its own window
            raise LoadError(f"the assistant in {folder} has a window of {kind.window}, and the target only of {kept}")
    return AssistantConfig(decoder, clusters)


class Assistant:
    """A row reads a token, the state before it (`Step.features`), and the target's KV of its span's prefix.

    `hidden` is for `logits`, and `features` is the state that a row's children read.
    """

    cache_layout = CacheLayout([])
    active_share = 1.0

    def __init__(
        self, weights: CheckpointWeights, config: AssistantConfig, target: GemmaLM, token_ids: Ints | None
    ) -> None:
        self.backend = weights.backend
        self.target = target
        self.token_ids = token_ids
        decoder = config.decoder
        backbone = target.config.hidden_size
        assert decoder.gemma
        self.vocab_size = target.vocab_size
        self.taps = (target.config.layers,)
        self.project_in = weights.matrix({"pre_projection": decoder.hidden_size}, 2 * backbone)
        places = target.cache_layout.places
        self.layers = [
            GemmaLayer(weights, decoder, index, places[target.gemma.last_writer(kind.name)], frozen=True)
            for index, kind in enumerate(decoder.gemma.kinds)
        ]
        self.norm = weights.norm("model.norm", decoder.hidden_size, decoder.norm_eps)
        self.project_out = weights.matrix({"post_projection": backbone}, decoder.hidden_size)
        head = "model.embed_tokens" if decoder.tied_embeddings else "lm_head"
        self.clusters = None
        if config.clusters is None:
            self.head = weights.matrix({head: decoder.vocab_size}, decoder.hidden_size, rows=token_ids)
        elif token_ids is None:
            self.clusters = _Clusters(weights, decoder, head, *config.clusters)
        else:
            raise LoadError(f"--speculative-token-map does not apply: {weights.checkpoint.folder} clusters its tokens")
        weights.finish("lm_head.weight", "embed_tokens.weight")

    def forward(self, step: ModelInput, batches: Sequence[Batch]) -> StepOutput:
        ops = self.backend
        assert step.features is not None
        x = ops.linear(ops.concat([self.target.embed(step.token_ids()), step.features], 1), self.project_in)
        for layer in self.layers:
            x = layer(x, batches[layer.group])
        x = ops.norm(ops.take(x, step.output_rows), self.norm)
        return StepOutput(x, ops.linear(x, self.project_out))

    def logits(self, hidden: Tensor) -> Floats:
        return self.clusters(hidden) if self.clusters else self.backend.to_numpy(self.backend.linear(hidden, self.head))


class _Clusters:
    """An LM head that scores only the tokens of a row's best clusters, much as a row chooses experts."""

    def __init__(self, weights: CheckpointWeights, config: ModelConfig, head: str, count: int, scored: int) -> None:
        self.backend = ops = weights.backend
        ordering = weights.array("masked_embedding.token_ordering", (config.vocab_size,))
        if ordering.dtype.kind not in "iu" or not np.array_equal(np.sort(ordering), np.arange(config.vocab_size)):
            raise LoadError(f"the tensor token_ordering in {weights.checkpoint.folder} must name every token once")
        self.tokens = ordering.reshape(count, -1)
        self.scored = scored
        self.centroids = weights.matrix({"masked_embedding.centroids": count}, config.hidden_size)
        rows = weights.floats(f"{head}.weight", (config.vocab_size, config.hidden_size))
        self.heads = ops.make_group([ops.make_matrix([rows[tokens]], weights.format) for tokens in self.tokens])

    def __call__(self, hidden: Tensor) -> Floats:
        ops = self.backend
        choices, _ = ops.route(ops.linear(hidden, self.centroids), self.scored, True)
        clusters = np.asarray(choices).ravel()
        rows = np.arange(len(choices), dtype=np.int32).repeat(self.scored)
        logits = np.full((len(choices), self.tokens.size), -np.inf, np.float32)
        logits[rows[:, None], self.tokens[clusters]] = ops.to_numpy(
            ops.grouped_linear(hidden, self.heads, clusters, rows)
        )
        return logits
