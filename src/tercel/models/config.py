"""A decoder's shape, read from config.json. The families differ only in the data here."""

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
}
_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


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

    @property
    def architecture(self) -> str:
        return next(name for name, family in ARCHITECTURES.items() if family == self.family)

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * KV_BYTES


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
    rotary = read_rotary(config, head_dim, context_length)
    attention_bias = family in ("llama", "qwen3") and bool(config.get("attention_bias"))
    return ModelConfig(
        family=family,
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=size("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        context_length=max(context_length, rotary.stretched_context),
        rotary=rotary,
        windows=_windows(config, family, layers),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
        head_norms=family == "qwen3",
        tied_embeddings=bool(config.get("tie_word_embeddings", False)),
    )


def _windows(config: dict[str, Any], family: str, layers: int) -> tuple[int | None, ...]:
    window = config.get("sliding_window", 4096)
    if family == "mistral":
        return (window,) * layers
    if family == "llama" or not config.get("use_sliding_window"):
        return (None,) * layers
    if kinds := config.get("layer_types"):
        if len(kinds) != layers:
            raise LoadError(f"layer_types has {len(kinds)} entries for {layers} layers")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    return tuple(window if layer >= config.get("max_window_layers", 28) else None for layer in range(layers))
