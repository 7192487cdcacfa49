"""The backbone of a block drafter: Qwen3's layers, whose cached KV comes straight from the target's hidden states."""

from collections.abc import Callable, Sequence

from tercel.backends.base import Batch, Floats, IndexList, Norm, Tensor
from tercel.core.step import ModelInput
from tercel.layers.block_attention import BlockAttention, BlockBatches
from tercel.layers.block_convolution import BlockConvolution
from tercel.layers.mlp import MLP
from tercel.layers.weights import Weights
from tercel.models.base import StepOutput
from tercel.models.dflash.config import DFlashConfig
from tercel.models.dflash.links import CandidateSelector, MarkovHead
from tercel.models.eagle import Vocabulary


class DFlashLayer:
    def __init__(self, weights: Weights, config: DFlashConfig, index: int, block_size: int) -> None:
        name = f"layers.{index}"
        self.backend = weights.backend
        self.group, layer = config.cache_layout.places[index]
        self.attention_norm = weights.norm(f"{name}.input_layernorm", config.hidden_size, config.norm_eps)
        self.attention = BlockAttention(weights, config.attentions[index], f"{name}.self_attn", layer, block_size)
        self.mlp_norm = weights.norm(f"{name}.post_attention_layernorm", config.hidden_size, config.norm_eps)
        self.mlp = MLP(weights, config.mlp, f"{name}.mlp", weights.sharding)
        self.attention_convolution, self.mlp_convolution = (
            BlockConvolution(weights, config.convolution, f"{name}.{part}", block_size) if config.convolution else None
            for part in ("attention_conv", "mlp_conv")
        )

    def forward(self, x: Tensor, batches: Sequence[BlockBatches]) -> Tensor:
        def attend(normed: Tensor) -> Tensor:
            return self.attention.forward(normed, batches[self.group])

        x = self._add(x, self.attention_norm, attend, self.attention_convolution)
        return self._add(x, self.mlp_norm, lambda normed: self.mlp.forward(normed, None, None), self.mlp_convolution)

    def _add(
        self, x: Tensor, norm: Norm, sublayer: Callable[[Tensor], Tensor], convolution: BlockConvolution | None
    ) -> Tensor:
        normed = self.backend.norm(x, norm)
        return self.backend.add(x, convolution.around(sublayer, normed) if convolution else sublayer(normed))


class DFlashModel:
    """A `Model` whose ordinary pass only writes the context. `predict` drafts, with blocks of `block_size` rows."""

    active_share = 1.0

    def __init__(
        self,
        weights: Weights,
        config: DFlashConfig,
        vocabulary: Vocabulary,
        link: MarkovHead | CandidateSelector | None,
        most_drafts: int,
    ) -> None:
        hidden = config.hidden_size
        self.backend = weights.backend
        self.config = config
        self.vocabulary = vocabulary
        self.vocab_size = config.vocab_size
        self.token_ids = vocabulary.token_ids
        self.cache_layout = config.cache_layout
        self.link = link
        self.drafts = min(config.drafts, most_drafts)
        self.block_size = self.drafts if config.anchor_drafts else self.drafts + 1
        self.fc = weights.matrix({"fc": hidden}, len(config.taps) * hidden)
        self.hidden_norm = weights.norm("hidden_norm", hidden, config.norm_eps)
        self.layers = [DFlashLayer(weights, config, index, self.block_size) for index in range(len(config.attentions))]
        self.norm = weights.norm("norm", hidden, config.norm_eps)

    def fuse(self, target_features: Tensor) -> Tensor:
        """Turn the target's tapped features into the context, from which every layer makes its keys and values."""
        return self.backend.norm(self.backend.linear(target_features, self.fc), self.hidden_norm)

    def forward(self, step: ModelInput, batches: Sequence[Batch]) -> StepOutput:
        assert step.features is not None
        for layer in self.layers:
            layer.attention.store(step.features, batches[layer.group])
        return StepOutput(self.backend.take(step.features, step.output_rows))

    def block(self, anchor: int) -> list[int]:
        return [anchor] + [self.config.mask_token] * (self.block_size - 1)

    def predict(self, tokens: IndexList, batches: Sequence[BlockBatches]) -> Tensor:
        """Return, for each block of `tokens`, the hidden states that predict the `drafts` tokens after its anchor."""
        ops = self.backend
        x = self._scaled(ops.embed(self.vocabulary.embedding, tokens), self.config.embedding_scale)
        for layer in self.layers:
            x = layer.forward(x, batches)
        if not self.config.anchor_drafts:
            masks = ops.arange(x.shape[0] // self.block_size * self.drafts)
            x = ops.take(x, masks + masks // self.drafts + 1)
        return ops.norm(x, self.norm)

    def logits(self, hidden: Tensor) -> Floats:
        return self.backend.to_numpy(self.project(hidden))

    def project(self, hidden: Tensor) -> Tensor:
        """Compute the logits, and leave them with the backend."""
        ops = self.backend
        cap = self.config.logit_cap
        logits = ops.linear(self._scaled(hidden, self.vocabulary.logit_scale), self.vocabulary.head)
        return ops.soft_cap(logits, cap) if cap else logits

    def _scaled(self, x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else self.backend.scale(x, factor)
