"""Reads a head's shape and options from the config.json of any of the published layouts."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from tercel.core.errors import LoadError
from tercel.layers.base import FeedForwardConfig
from tercel.layers.decoder import DecoderLayerConfig
from tercel.loader.config import naming
from tercel.loader.eagle.layouts import Algorithm
from tercel.loader.experts import expert_index
from tercel.loader.quantised.methods import read_method
from tercel.models.common import layer_indices, read_attention, read_layer, read_mlp, read_sparse_mlps
from tercel.models.config import ModelConfig
from tercel.models.eagle import HeadConfig
from tercel.models.family import LLAMA_STYLE, EagleLayerStyle
from tercel.models.registry import find_architecture
from tercel.models.settings import Settings, size

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def default_taps(layers: int) -> tuple[int, ...]:
    """A low, a middle and a high layer. In a very shallow target, some of them coincide."""
    return tuple(min(max(tap, 0), layers - 1) for tap in (2, layers // 2, layers - 3))


def parse_head_config(
    config: Settings, algorithm: Algorithm, tensors: Collection[str], target: ModelConfig, path: Path
) -> HeadConfig:
    """Read a head's config, and check it against its target. `tensors` has the common names of the head's tensors."""
    kind = config.get("speculators_model_type", algorithm.lower())
    if kind != algorithm.lower():
        raise LoadError(f"{path} describes a speculator of type {kind!r}, which is not supported with these tensors")
    nested = _section(config, "transformer_layer_config", path)  # the `speculators` format has it
    if nested and algorithm == "EAGLE":
        nested = nested | {"num_hidden_layers": 1}  # whatever the config says, this format has one layer
    decoder = nested or config
    read_method(decoder, path)  # refuses the quantised formats that cannot be read
    with naming(path):
        # Outside the `speculators` format, `model_type` is often just copied from the target.
        layers = _layers(decoder, algorithm, tensors, _style(nested.get("model_type")))
        vocab_size = size(decoder, "vocab_size")
    hidden_size = layers[0].hidden_size
    options = _section(config, "spec_config", path) | config  # some SpecForge configs nest their options
    stated_size = options.get("target_hidden_size") if algorithm == "EAGLE3" else None
    check_target("hidden size", stated_size or hidden_size, target.hidden_size, path)
    check_target("vocabulary", vocab_size, target.vocab_size, path)
    fc_bias = options.get("fusion_bias", options.get("bias", algorithm == "EAGLE" and "fc.bias" in tensors))
    head = HeadConfig(
        vocab_size=vocab_size,
        layers=layers,
        taps=(target.num_layers,),
        target_hidden_size=target.hidden_size,
        fc_bias=bool(fc_bias),
        tied_embeddings=bool(decoder.get("tie_word_embeddings")),
    )
    if algorithm == "EAGLE":
        return replace(head, layernorms=bool(options.get("layernorms")))

    draft_vocab_size = options.get("draft_vocab_size")
    if draft_vocab_size is not None and not (type(draft_vocab_size) is int and draft_vocab_size > 0):
        raise LoadError(f"{path}: draft_vocab_size must be a positive integer, not {draft_vocab_size!r}")
    resized = hidden_size != target.hidden_size
    if resized and draft_vocab_size is None:
        draft_vocab_size = vocab_size
    return replace(
        head,
        taps=_taps(options, target.num_layers, path),
        draft_vocab_size=draft_vocab_size,
        own_embedding=resized or bool(options.get("embed_requires_grad")),
        norm_before_fc=bool(options.get("norm_before_fc")),
        fc_norm=bool(options.get("fc_norm") or options.get("use_aux_norm")),
        norm_before_residual=bool(options.get("norm_before_residual")),
        norm_output=bool(options.get("norm_output")),
    )


def check_target(what: str, needed: object, found: int, path: Path) -> None:
    if needed != found:
        raise LoadError(
            f"the head in {path.parent} was made for another target: it needs a {what} of {needed}, "
            f"and this target's is {found}"
        )


def _section(config: Settings, key: str, path: Path) -> Settings:
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise LoadError(f"{path}: {key} must be an object")
    return section


def _style(model_type: object) -> EagleLayerStyle:
    architecture = find_architecture({"model_type": model_type})
    return architecture.family.eagle_style if architecture else LLAMA_STYLE


def _layers(
    config: Settings, algorithm: Algorithm, tensors: Collection[str], style: EagleLayerStyle
) -> tuple[DecoderLayerConfig, ...]:
    """Read a head's layers. Its config often copies the target's keys, so biases and norms also go by the tensors."""

    def has(*names: str) -> bool:
        return any(f"layers.0.self_attn.{name}" in tensors for name in names)

    bias = bool(config.get("attention_bias"))
    attention = replace(
        read_attention(config, bias=bias, default_head_dim=style.default_head_dim),
        qkv_bias=bias or has("q_proj.bias", "k_proj.bias", "v_proj.bias"),
        head_norms=style.head_norms or has("q_norm.weight", "k_norm.weight"),
    )
    mixers = [replace(attention, window=window) for window in _windows(config)]
    if algorithm == "EAGLE3":  # its first layer reads the token's embedding beside the state
        mixers[0] = replace(mixers[0], input_size=2 * attention.hidden_size)
    dense = read_mlp(config, bias=style.reads_mlp_bias and bool(config.get("mlp_bias")))
    mlps: Sequence[FeedForwardConfig] = [dense] * len(mixers)
    if any(expert_index(name) is not None for name in tensors):
        mlps = read_sparse_mlps(config, dense)
    return tuple(read_layer(config, mixer, mlp) for mixer, mlp in zip(mixers, mlps, strict=True))


def _windows(config: Settings) -> list[int | None]:
    """Read each layer's window. `layer_types` may be the target's, and so of any length."""
    layers = layer_indices(config)
    window = config.get("sliding_window")
    if window is not None and not (type(window) is int and window > 0):
        raise LoadError(f"sliding_window must be a positive integer, not {window!r}")
    types = config.get("layer_types")
    if not isinstance(types, list):
        return [window if config.get("use_sliding_window") else None for _ in layers]
    sliding = [index for index, layer_type in enumerate(types) if layer_type == "sliding_attention"]
    return [window if index in sliding else None for index in layers]


def _taps(config: Settings, layers: int, path: Path) -> tuple[int, ...]:
    """Read which layers of the target an EAGLE-3 head taps."""
    nested = _section(config, "eagle_config", path)
    if not nested.get("use_aux_hidden_state", True):
        return (layers,)
    # Under `eagle_config`, id i means the output of layer i. At the top level, as in `speculators`, it means the input.
    ids = nested.get(LAYER_IDS) or config.get(LAYER_IDS)
    shift = 1 if nested.get(LAYER_IDS) else 0
    if ids and not (isinstance(ids, list) and all(type(index) is int for index in ids)):
        raise LoadError(f"{path}: {LAYER_IDS} must be a list of integers, not {ids!r}")
    taps = tuple(index + shift for index in ids) if ids else default_taps(layers)
    if not all(0 <= tap <= layers for tap in taps):
        raise LoadError(
            f"the head in {path.parent} was made for another target: it reads the layers {ids}, "
            f"and this target has {layers}"
        )
    if layers in taps:
        raise LoadError(f"{path}: {LAYER_IDS} names the output of the target's last layer, which is not supported")
    count = config.get("num_aux_hidden_states") or nested.get("num_aux_hidden_states") or len(taps)
    if count != len(taps):
        raise LoadError(f"{path}: num_aux_hidden_states is {count}, but {LAYER_IDS} does not name as many layers")
    return taps
