"""The EAGLE and EAGLE-3 draft heads. `tercel train` trains this same code, through its own weights and backend."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tercel.backends.base import Batch, Floats, IndexList, Ints, Matrix, Norm, Tensor
from tercel.cache.groups import CacheLayout
from tercel.core.step import ModelInput
from tercel.layers.decoder import DecoderLayerConfig
from tercel.layers.weights import Weights
from tercel.models.base import StepOutput
from tercel.models.config import active_share, cache_layout


@dataclass(frozen=True, slots=True)
class HeadConfig:
    vocab_size: int
    layers: tuple[DecoderLayerConfig, ...]
    taps: tuple[int, ...]  # as in `Step.taps`
    target_hidden_size: int
    fc_bias: bool = False
    draft_vocab_size: int | None = None  # None: the head borrows the target's LM head
    own_embedding: bool = False
    tied_embeddings: bool = False
    # EAGLE
    layernorms: bool = False  # on the embedding, on the first layer's input and on the output
    # EAGLE-3
    norm_before_fc: bool = False  # one norm over the joined features
    fc_norm: bool = False  # one norm for each feature
    norm_before_residual: bool = False  # the residual is the normed state
    norm_output: bool = False  # a child row reads the normed state

    @property
    def hidden_size(self) -> int:
        return self.layers[0].hidden_size

    @property
    def cache_layout(self) -> CacheLayout:
        return cache_layout(self.layers)

    def load_norm(self, weights: Weights, name: str, size: int | None = None) -> Norm:
        """Load a norm, by default of the hidden size."""
        return weights.norm(name, size or self.hidden_size, self.layers[0].norm_eps)


class Vocabulary(NamedTuple):
    """A head's embedding and LM head, which it may borrow from its target."""

    embedding: Matrix
    head: Matrix
    token_ids: Ints | None = None  # the token of each of `head`'s outputs
    logit_scale: float = 1.0  # a borrowed LM head comes with the target's scale


class Head(ABC):
    """A `FeatureHead`: a stack of decoder layers. The kinds of head differ in what the first layer reads."""

    def __init__(
        self,
        weights: Weights,
        config: HeadConfig,
        vocabulary: Vocabulary,
        *,
        state_norm: Norm | None,  # seen by the LM head and by child rows
        logits_norm: Norm | None = None,  # seen only by the LM head
    ) -> None:
        self.backend = weights.backend
        self.config = config
        self.vocabulary = vocabulary
        self.vocab_size = config.vocab_size
        self.token_ids = vocabulary.token_ids
        self.taps = config.taps
        self.cache_layout = config.cache_layout
        self.active_share = active_share(config.layers, config.vocab_size * config.hidden_size)
        self.state_norm = state_norm
        self.logits_norm = logits_norm
        places = self.cache_layout.places
        first = config.layers[0]
        self.first_mixer = first.mixer.build(weights, "layers.0", places[0], after_norm=None)
        self.first_mlp_norm = config.load_norm(weights, "layers.0.post_attention_layernorm")
        self.first_mlp = first.mlp.build(weights, "layers.0.mlp", after_norm=None)
        self.later_layers = [
            layer.build(weights, f"layers.{index}", places[index]) for index, layer in enumerate(config.layers[1:], 1)
        ]

    def forward(self, step: ModelInput, batches: Sequence[Batch]) -> StepOutput:
        assert step.features is not None
        return StepOutput(self.advance(step.token_ids(), step.features, batches, step.output_rows))

    def fuse(self, target_features: Tensor) -> Tensor:
        return target_features

    def advance(
        self, tokens: IndexList, states: Tensor, batches: Sequence[Batch], keep: IndexList | None = None
    ) -> Tensor:
        """Compute the next states of the rows in `keep`, or of all rows."""
        x, norm, residual = self._first_input(self.backend.embed(self.vocabulary.embedding, tokens), states)
        x = self.first_mixer.forward(x, norm, residual, batches[0], None if self.later_layers else keep)
        x = self.first_mlp.forward(x, self.first_mlp_norm, x)
        for layer in self.later_layers:
            x = layer.forward(x, batches, keep if layer is self.later_layers[-1] else None, None)
        return self._normed(x, self.state_norm)

    def logits(self, hidden: Tensor) -> Floats:
        return self.backend.to_numpy(self.project(hidden))

    def project(self, hidden: Tensor) -> Tensor:
        """Compute the logits, and leave them with the backend."""
        scale = self.vocabulary.logit_scale
        logits = self.backend.linear(hidden, self.vocabulary.head, self.logits_norm)
        return logits if scale == 1 else self.backend.scale(logits, scale)

    @abstractmethod
    def _first_input(self, embedded: Tensor, states: Tensor) -> tuple[Tensor, Norm | None, Tensor]:
        """Return what the first layer's attention reads, the norm for that input, and the residual."""

    def _normed(self, x: Tensor, norm: Norm | None) -> Tensor:
        return x if norm is None else self.backend.norm(x, norm)


class EagleHead(Head):
    """Reads the target's final state. `fc` mixes the token in at every step."""

    def __init__(self, weights: Weights, config: HeadConfig, vocabulary: Vocabulary) -> None:
        def optional_norm(name: str) -> Norm | None:
            return config.load_norm(weights, name) if config.layernorms else None

        super().__init__(weights, config, vocabulary, state_norm=optional_norm("norm"))
        self.fc = weights.matrix({"fc": config.hidden_size}, 2 * config.hidden_size, bias=config.fc_bias)
        self.embedding_norm = optional_norm("embedding_layernorm")
        self.input_norm = optional_norm("layers.0.input_layernorm")

    def _first_input(self, embedded: Tensor, states: Tensor) -> tuple[Tensor, Norm | None, Tensor]:
        ops = self.backend
        x = ops.linear(ops.concat([self._normed(embedded, self.embedding_norm), states], 1), self.fc)
        return x, self.input_norm, x


class Eagle3Head(Head):
    """Reads several of the target's layers, which `fc` fuses once. The token enters only through attention."""

    def __init__(self, weights: Weights, config: HeadConfig, vocabulary: Vocabulary) -> None:
        width = config.target_hidden_size
        taps = len(config.taps)
        final_norm = config.load_norm(weights, "norm")
        super().__init__(
            weights,
            config,
            vocabulary,
            state_norm=final_norm if config.norm_output else None,
            logits_norm=None if config.norm_output else final_norm,
        )
        self.fc = weights.matrix({"fc": config.hidden_size}, taps * width, bias=config.fc_bias)
        self.joined_norm = config.load_norm(weights, "input_norm", taps * width) if config.norm_before_fc else None
        self.feature_norms = [config.load_norm(weights, f"fc_norm.{i}", width) for i in range(taps) if config.fc_norm]
        self.embedding_norm = config.load_norm(weights, "layers.0.input_layernorm")
        self.hidden_norm = config.load_norm(weights, "layers.0.hidden_norm")

    def fuse(self, target_features: Tensor) -> Tensor:
        ops = self.backend
        x = self._normed(target_features, self.joined_norm)
        if not self.feature_norms:
            return ops.linear(x, self.fc)
        return self.fuse_separate(ops.split(x, [self.config.target_hidden_size] * len(self.taps)))

    def fuse_separate(self, features: Sequence[Tensor]) -> Tensor:
        """Fuse one tensor for each tap, in a head that has a norm for each."""
        ops = self.backend
        normed = [ops.norm(part, norm) for part, norm in zip(features, self.feature_norms, strict=True)]
        return ops.linear(ops.concat(normed, 1), self.fc)

    def _first_input(self, embedded: Tensor, states: Tensor) -> tuple[Tensor, Norm | None, Tensor]:
        ops = self.backend
        normed = ops.norm(states, self.hidden_norm)
        x = ops.concat([ops.norm(embedded, self.embedding_norm), normed], 1)
        return x, None, normed if self.config.norm_before_residual else states
