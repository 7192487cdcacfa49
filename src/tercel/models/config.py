"""A decoder's shape. Most families differ only in the data here."""

from dataclasses import dataclass

from tercel.cache.groups import CacheLayout, CacheSpec
from tercel.layers.rotary import Rotary
from tercel.models.parsers.families import ARCHITECTURES


@dataclass(frozen=True, slots=True)
class SigmoidRouting:
    """As in `Backend.route_sigmoid`."""

    groups: int
    best_groups: int
    scale: float


@dataclass(frozen=True, slots=True)
class ExpertConfig:
    total: int
    active: int  # for each row
    size: int  # of one expert's MLP
    renormalise: bool  # the shares of a row's experts sum to 1
    layers: tuple[int, ...]  # the others have a dense MLP
    shared_size: int = 0  # of an MLP that every row goes through, beside its experts
    sigmoid: SigmoidRouting | None = None  # by default, shares are a softmax


@dataclass(frozen=True, slots=True)
class Multipliers:
    """Granite's constants, and Gemma's one."""

    embedding: float = 1.0
    residual: float = 1.0  # on what attention and the MLP add to the residual stream
    attention: float = 1.0  # on the scores, beyond the usual 1 / sqrt(head_dim)
    logits: float = 1.0


@dataclass(frozen=True, slots=True)
class LatentConfig:
    """DeepSeek's attention. The model has one KV head of `rotated_dim + rank` dimensions, with no separate values."""

    rank: int  # of the compressed keys and values
    query_rank: int  # 0 if queries are not compressed
    rotated_dim: int
    plain_dim: int  # the rest of a query head
    value_dim: int
    interleaved: bool  # neighbouring dimensions rotate together
    score_scale: float


@dataclass(frozen=True, slots=True)
class AttentionKind:
    """Gemma's sliding layers, or its full ones."""

    name: str
    kv_heads: int
    head_dim: int
    rotary: Rotary
    window: int | None
    keys_as_values: bool  # one projection gives both


@dataclass(frozen=True, slots=True)
class GemmaConfig:
    kinds: tuple[AttentionKind, ...]  # per layer; the model's own `kv_heads`, `head_dim` and `rotary` are the first's
    writers: int  # the first layers write KV, and each of the others reads that of the last writer of its kind
    double_wide: bool  # those others have an MLP of twice the size
    per_layer_size: int  # of the embedding that each layer has to itself; 0 for none
    soft_cap: float | None  # on the logits

    def last_writer(self, name: str) -> int:
        """The last layer of this kind that writes KV."""
        return max(index for index, kind in enumerate(self.kinds[: self.writers]) if kind.name == name)


@dataclass(frozen=True, slots=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    context_length: int
    rotary: Rotary
    windows: tuple[int | None, ...]  # per layer
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool
    tied_embeddings: bool
    experts: ExpertConfig | None = None
    multipliers: Multipliers = Multipliers()
    latent: LatentConfig | None = None
    gemma: GemmaConfig | None = None

    @property
    def architecture(self) -> str:
        return next(name for name, family in ARCHITECTURES.items() if family == self.family)

    @property
    def cache_layout(self) -> CacheLayout:
        if self.gemma:
            writers = self.gemma.kinds[: self.gemma.writers]
            return CacheLayout([CacheSpec(kind.kv_heads, kind.head_dim, kind.window) for kind in writers])
        latent = self.latent is not None
        return CacheLayout([CacheSpec(self.kv_heads, self.head_dim, window, latent) for window in self.windows])

    @property
    def active_share(self) -> float:
        """Of the weights in the layers and the LM head, the share that a single row reads."""
        if not (experts := self.experts):
            return 1.0
        # Counted in vectors of the hidden size.
        sparse = len(experts.layers)
        dense = self.vocab_size + self.layers * self._attention_size + (self.layers - sparse) * 3 * self.mlp_size
        always = dense + sparse * (experts.total + 3 * experts.shared_size)
        each = sparse * 3 * experts.size
        return (always + experts.active * each) / (always + experts.total * each)

    @property
    def _attention_size(self) -> float:
        if not (latent := self.latent):
            return 2 * (self.heads + self.kv_heads) * self.head_dim
        queries = (latent.query_rank or self.hidden_size) * (latent.plain_dim + latent.rotated_dim)
        inner = (queries + latent.rank * (latent.plain_dim + latent.value_dim)) / self.hidden_size
        return latent.query_rank + self.head_dim + self.heads * (inner + latent.value_dim)
