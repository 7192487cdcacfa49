"""A decoder's shape, read from config.json. The families differ only in the data here."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tercel.backends.base import KV_BYTES
from tercel.core.errors import LoadError
from tercel.models.hub import read_json
from tercel.models.rotary import Rotary, read_rotary

ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "GraniteMoeForCausalLM": "granitemoe",
    "MixtralForCausalLM": "mixtral",
    "Qwen3MoeForCausalLM": "qwen3_moe",
}
_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True, slots=True)
class ExpertConfig:
    total: int
    active: int  # for each row
    size: int  # of one expert's MLP
    renormalise: bool  # the shares of a row's experts sum to 1
    layers: tuple[int, ...]  # the others have a dense MLP


@dataclass(frozen=True, slots=True)
class Multipliers:
    """Granite's constants."""

    embedding: float = 1.0
    residual: float = 1.0  # on what attention and the MLP add to the residual stream
    attention: float = 1.0  # on the scores, beyond the usual 1 / sqrt(head_dim)
    logits: float = 1.0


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

    @property
    def architecture(self) -> str:
        return next(name for name, family in ARCHITECTURES.items() if family == self.family)

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * KV_BYTES

    @property
    def active_share(self) -> float:
        """Of the weights in the layers and the LM head, the share that a single row reads."""
        if not (experts := self.experts):
            return 1.0
        # Counted in vectors of the hidden size.
        sparse, attention = len(experts.layers), 2 * (self.heads + self.kv_heads) * self.head_dim
        dense = self.vocab_size + self.layers * attention + (self.layers - sparse) * 3 * self.mlp_size
        routers, each = sparse * experts.total, sparse * 3 * experts.size
        return (dense + routers + experts.active * each) / (dense + routers + experts.total * each)


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    config = read_json(path)
    names = config.get("architectures")
    name = names[0] if isinstance(names, list) and names else names or config.get("model_type")
    family = ARCHITECTURES.get(str(name), name)
    if family not in ARCHITECTURES.values():
        raise LoadError(f"the architecture {name} in {path} is not supported; these are: {', '.join(ARCHITECTURES)}")
    return parse_config(config, str(family), path)


def parse_config(config: dict[str, Any], family: str, path: Path) -> ModelConfig:
    try:
        return _parse(config, family)
    except KeyError as error:
        raise LoadError(f"{path} lacks {error}") from error
    except (LoadError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise LoadError(f"{path}: {error}") from error


def read_generation_defaults(folder: Path) -> tuple[list[int], dict[str, float]]:
    """The end tokens, and the sampling values that the model's authors chose."""
    path = folder / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    ends: list[int] = []
    for source in (generation, read_json(folder / "config.json")):
        ids = source.get("eos_token_id")
        ends += [token for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int)]
    defaults = {key: generation[key] for key in _SAMPLING_DEFAULTS if generation.get(key) is not None}
    if defaults.get("top_k") == 0:  # transformers' way to say "no limit"
        del defaults["top_k"]
    return ends, defaults


def _parse(config: dict[str, Any], family: str) -> ModelConfig:
    def size(key: str, default: int | None = None) -> int:
        value = config[key] if default is None else config.get(key) or default
        if not isinstance(value, int) or value < 1:
            raise LoadError(f"{key} must be a positive integer, not {value!r}")
        return value

    if config.get("quantization_config"):
        raise LoadError(
            "checkpoints that are already quantised are not supported; use the original with --quantization"
        )
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise LoadError(f"the activation {config['hidden_act']!r} is not supported")
    hidden_size, heads, layers = size("hidden_size"), size("num_attention_heads"), size("num_hidden_layers")
    head_dim = size("head_dim", 128 if family == "qwen3" else hidden_size // heads)
    kv_heads = size("num_key_value_heads", heads)
    if heads % kv_heads or head_dim % 2:
        raise LoadError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
    context_length = size("max_position_embeddings", 2048)
    rotary = read_rotary({"rope_theta": 1e6} | config if family == "mixtral" else config, head_dim, context_length)
    attention_bias = family in ("llama", "qwen3", "qwen3_moe", "granitemoe") and bool(config.get("attention_bias"))
    return ModelConfig(
        family=family,
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=size("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=float(config.get("rms_norm_eps", 1e-5 if family == "mixtral" else 1e-6)),
        context_length=max(context_length, rotary.stretched_context),
        rotary=rotary,
        windows=_windows(config, family, layers),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
        head_norms=family in ("qwen3", "qwen3_moe"),
        tied_embeddings=bool(config.get("tie_word_embeddings", False)),
        experts=_experts(config, family, layers, size),
        multipliers=_multipliers(config, head_dim) if family == "granitemoe" else Multipliers(),
    )


def _experts(config: dict[str, Any], family: str, layers: int, size: Callable[..., int]) -> ExpertConfig | None:
    if family not in ("granitemoe", "mixtral", "qwen3_moe"):
        return None
    total = size("num_experts" if "num_experts" in config else "num_local_experts")
    active = size("num_experts_per_tok")
    if active > total:
        raise LoadError(f"num_experts_per_tok is {active}, but there are only {total} experts")
    if family != "qwen3_moe":
        return ExpertConfig(total, active, size("intermediate_size"), True, tuple(range(layers)))
    step, dense = size("decoder_sparse_step", 1), config.get("mlp_only_layers") or []
    if not (isinstance(dense, list) and all(type(layer) is int for layer in dense)):
        raise LoadError(f"mlp_only_layers must be a list of integers, not {dense!r}")
    sparse = tuple(layer for layer in range(step - 1, layers, step) if layer not in dense)
    renormalise = bool(config.get("norm_topk_prob"))
    return ExpertConfig(total, active, size("moe_intermediate_size"), renormalise, sparse) if sparse else None


def _multipliers(config: dict[str, Any], head_dim: int) -> Multipliers:
    def number(key: str) -> float:
        value = config.get(key, 1.0)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise LoadError(f"{key} must be a positive number, not {value!r}")
        return float(value)

    return Multipliers(
        embedding=number("embedding_multiplier"),
        residual=number("residual_multiplier"),
        attention=number("attention_multiplier") * math.sqrt(head_dim),
        logits=1 / number("logits_scaling"),
    )


def _windows(config: dict[str, Any], family: str, layers: int) -> tuple[int | None, ...]:
    window = config.get("sliding_window", None if family == "mixtral" else 4096)
    if family in ("mistral", "mixtral"):
        return (window,) * layers
    if family in ("llama", "granitemoe") or not config.get("use_sliding_window"):
        return (None,) * layers
    if family == "qwen3_moe":
        return (window,) * layers
    if kinds := config.get("layer_types"):
        if len(kinds) != layers:
            raise LoadError(f"layer_types has {len(kinds)} entries for {layers} layers")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    return tuple(window if layer >= config.get("max_window_layers", 28) else None for layer in range(layers))
