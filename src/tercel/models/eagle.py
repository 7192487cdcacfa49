"""The two heads. `tercel train` trains this same code, through its own weights and backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tercel.backends.base import Batch, Floats, IndexList, Ints, Matrix, Norm, Tensor
from tercel.core.step import ModelInput
from tercel.layers.weights import Weights
from tercel.models.base import StepOutput
from tercel.models.config import ModelConfig
from tercel.models.decoder import DecoderLayer, PagedDecoder


@dataclass(frozen=True, slots=True)
class HeadConfig:
    decoder: ModelConfig
    taps: tuple[int, ...]  # as in `Step.taps`
    target_hidden_size: int
    fc_bias: bool
    draft_vocab_size: int | None = None  # None: the head borrows the target's LM head
    own_embedding: bool = False
    # EAGLE
    layernorms: bool = False  # on the embedding, on the first layer's input and on the output
    # EAGLE-3
    norm_before_fc: bool = False  # one norm over the joined features
    fc_norm: bool = False  # one norm for each feature
    norm_before_residual: bool = False  # the residual is the normed state
    norm_output: bool = False  # a child row reads the normed state


class Vocabulary(NamedTuple):
    """A head's way in and out, which it may borrow from its target."""

    embedding: Matrix
    head: Matrix
    token_ids: Ints | None = None  # the token of each of `head`'s outputs
    logit_scale: float = 1.0  # the target's, if `head` is


class Head(PagedDecoder):
    """A stack of decoder layers. The two kinds differ in what the first layer reads."""

    def __init__(self, weights: Weights, config: HeadConfig, vocabulary: Vocabulary, first_inputs: int) -> None:
        decoder = config.decoder
        super().__init__(weights, decoder)
        self.options = config
        self.taps = config.taps
        self.embedding, self.head, self.token_ids, self.logit_scale = vocabulary
        self.first_layer = DecoderLayer(weights, decoder, "layers.0", 0, first_inputs)
        self.later_layers = [
            (self._norm(weights, f"layers.{i}.input_layernorm"), DecoderLayer(weights, decoder, f"layers.{i}", i))
            for i in range(1, decoder.layers)
        ]
        self.state_norm: Norm | None = None  # seen by the LM head and by child rows
        self.logits_norm: Norm | None = None  # seen only by the LM head

    def forward(self, step: ModelInput, batches: Sequence[Batch]) -> StepOutput:
        assert step.features is not None
        return StepOutput(self.advance(step.token_ids(), step.features, batches, step.output_rows))

    def fuse(self, target_features: Tensor) -> Tensor:
        return target_features

    def advance(
        self, tokens: IndexList, states: Tensor, batches: Sequence[Batch], keep: IndexList | None = None
    ) -> Tensor:
        """The next states of the rows in `keep`, or of all rows."""
        x, norm, residual = self._first_input(self.backend.embed(self.embedding, tokens), states)
        x = self.first_layer(x, norm, residual, batches, None if self.later_layers else keep)
        for count, (norm, layer) in enumerate(self.later_layers, 1):
            x = layer(x, norm, x, batches, keep if count == len(self.later_layers) else None)
        return self._normed(x, self.state_norm)

    def logits(self, hidden: Tensor) -> Floats:
        return self.backend.to_numpy(self.project(hidden))

    def project(self, hidden: Tensor) -> Tensor:
        """The logits, left with the backend."""
        ops = self.backend
        logits = ops.linear(hidden, self.head, self.logits_norm)
        return logits if self.logit_scale == 1 else ops.scale(logits, self.logit_scale)

    def _first_input(self, embedded: Tensor, states: Tensor) -> tuple[Tensor, Norm | None, Tensor]:
        """What the first layer's attention reads, the norm for that, and the residual."""
        raise NotImplementedError

    def _norm(self, weights: Weights, name: str, size: int | None = None) -> Norm:
        return weights.norm(name, size or self.config.hidden_size, self.config.norm_eps)

    def _normed(self, x: Tensor, norm: Norm | None) -> Tensor:
        return x if norm is None else self.backend.norm(x, norm)


class EagleHead(Head):
    """Reads the target's final state. `fc` mixes the token in at every step."""

    def __init__(self, weights: Weights, config: HeadConfig, vocabulary: Vocabulary) -> None:
        hidden = config.decoder.hidden_size
        super().__init__(weights, config, vocabulary, hidden)
        self.fc = weights.matrix({"fc": hidden}, 2 * hidden, bias=config.fc_bias)
        self.embedding_norm, self.input_norm, self.state_norm = (
            self._norm(weights, name) if config.layernorms else None
            for name in ("embedding_layernorm", "layers.0.input_layernorm", "norm")
        )

    def _first_input(self, embedded: Tensor, states: Tensor) -> tuple[Tensor, Norm | None, Tensor]:
        ops = self.backend
        x = ops.linear(ops.concat([self._normed(embedded, self.embedding_norm), states], 1), self.fc)
        return x, self.input_norm, x


class Eagle3Head(Head):
    """Reads several of the target's layers, which `fc` fuses once. The token enters only through attention."""

    def __init__(self, weights: Weights, config: HeadConfig, vocabulary: Vocabulary) -> None:
        hidden = config.decoder.hidden_size
        width = config.target_hidden_size
        count = len(config.taps)
        super().__init__(weights, config, vocabulary, 2 * hidden)
        self.fc = weights.matrix({"fc": hidden}, count * width, bias=config.fc_bias)
        self.joined_norm = self._norm(weights, "input_norm", count * width) if config.norm_before_fc else None
        self.feature_norms = [self._norm(weights, f"fc_norm.{i}", width) for i in range(count) if config.fc_norm]
        self.embedding_norm = self._norm(weights, "layers.0.input_layernorm")
        self.hidden_norm = self._norm(weights, "layers.0.hidden_norm")
        if config.norm_output:
            self.state_norm = self._norm(weights, "norm")
        else:
            self.logits_norm = self._norm(weights, "norm")

    def fuse(self, target_features: Tensor) -> Tensor:
        ops = self.backend
        x = self._normed(target_features, self.joined_norm)
        if not self.feature_norms:
            return ops.linear(x, self.fc)
        return self.fuse_separate(ops.split(x, [self.options.target_hidden_size] * len(self.taps)))

    def fuse_separate(self, features: Sequence[Tensor]) -> Tensor:
        """For a head with a norm for each tap."""
        ops = self.backend
        normed = [ops.norm(part, norm) for part, norm in zip(features, self.feature_norms, strict=True)]
        return ops.linear(ops.concat(normed, 1), self.fc)

    def _first_input(self, embedded: Tensor, states: Tensor) -> tuple[Tensor, Norm | None, Tensor]:
        ops = self.backend
        normed = ops.norm(states, self.hidden_norm)
        x = ops.concat([ops.norm(embedded, self.embedding_norm), normed], 1)
        return x, None, normed if self.options.norm_before_residual else states
