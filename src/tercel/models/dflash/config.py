"""The shape of a block drafter."""

from dataclasses import dataclass

from tercel.cache.groups import CacheLayout
from tercel.layers.block_attention import BlockAttentionConfig
from tercel.layers.block_convolution import BlockConvolutionConfig
from tercel.layers.mlp import MLPConfig


@dataclass(frozen=True, slots=True)
class MarkovConfig:
    rank: int
    gated: bool


@dataclass(frozen=True, slots=True)
class SelectorConfig:
    rank: int
    top_k: int


@dataclass(frozen=True, slots=True)
class DFlashConfig:
    vocab_size: int
    hidden_size: int
    norm_eps: float
    attentions: tuple[BlockAttentionConfig, ...]  # one for each layer
    mlp: MLPConfig
    taps: tuple[int, ...]  # as in `Step.taps`
    block_size: int  # rows: the anchor, which is the request's last token, and then masks
    mask_token: int
    # If set, each row predicts the token after its position. If not, each mask predicts the token at its own position,
    # and the anchor predicts nothing.
    anchor_drafts: bool
    draft_vocab_size: int
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    convolution: BlockConvolutionConfig | None = None
    link: MarkovConfig | SelectorConfig | None = None

    @property
    def drafts(self) -> int:
        """The positions that one block predicts."""
        return self.block_size if self.anchor_drafts else self.block_size - 1

    @property
    def cache_layout(self) -> CacheLayout:
        return CacheLayout([attention.cache for attention in self.attentions])
