"""A head's shape and options, from the config.json of any of the published layouts."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from tercel.core.errors import LoadError
from tercel.loader.config import parse_config
from tercel.loader.eagle.layouts import Algorithm
from tercel.loader.expert_layouts import expert_of
from tercel.models.config import ModelConfig
from tercel.models.eagle import HeadConfig

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def default_taps(layers: int) -> tuple[int, ...]:
    """A low, a middle and a high layer. In a very shallow target, some of them coincide."""
    return tuple(min(max(tap, 0), layers - 1) for tap in (2, layers // 2, layers - 3))


def parse_head_config(
    config: dict[str, Any], algorithm: Algorithm, tensors: Collection[str], target: ModelConfig, path: Path
) -> HeadConfig:
    """`tensors` has the head's tensor names, in their common spelling."""
    kind = config.get("speculators_model_type", algorithm.lower())
    if kind != algorithm.lower():
        raise LoadError(f"{path} describes a speculator of type {kind!r}, which is not supported with these tensors")
    decoder = _decoder(config, algorithm, tensors, path)
    options = _section(config, "spec_config", path) | config  # some SpecForge configs nest their options
    target_hidden_size = decoder.hidden_size
    if algorithm == "EAGLE3":
        target_hidden_size = options.get("target_hidden_size") or target_hidden_size
    for what, expected, found in (
        ("hidden size", target_hidden_size, target.hidden_size),
        ("vocabulary", decoder.vocab_size, target.vocab_size),
    ):
        if expected != found:
            raise LoadError(
                f"the head in {path.parent} was made for another target: it needs a {what} of {expected}, "
                f"and this target's is {found}"
            )
    fc_bias = bool(options.get("fusion_bias", options.get("bias", algorithm == "EAGLE" and "fc.bias" in tensors)))
    if algorithm == "EAGLE":
        layernorms = bool(options.get("layernorms"))
        return HeadConfig(decoder, (target.layers,), target.hidden_size, fc_bias, layernorms=layernorms)

    draft_vocab_size = options.get("draft_vocab_size")
    if draft_vocab_size is not None and not (type(draft_vocab_size) is int and draft_vocab_size > 0):
        raise LoadError(f"{path}: draft_vocab_size must be a positive integer, not {draft_vocab_size!r}")
    resized = decoder.hidden_size != target.hidden_size
    if resized and draft_vocab_size is None:
        draft_vocab_size = decoder.vocab_size
    return HeadConfig(
        decoder,
        _taps(options, target.layers, path),
        target.hidden_size,
        fc_bias,
        draft_vocab_size=draft_vocab_size,
        own_embedding=resized or bool(options.get("embed_requires_grad")),
        norm_before_fc=bool(options.get("norm_before_fc")),
        fc_norm=bool(options.get("fc_norm") or options.get("use_aux_norm")),
        norm_before_residual=bool(options.get("norm_before_residual")),
        norm_output=bool(options.get("norm_output")),
    )


def _section(config: dict[str, Any], key: str, path: Path) -> dict[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise LoadError(f"{path}: {key} must be an object")
    return section


def _decoder(config: dict[str, Any], algorithm: Algorithm, tensors: Collection[str], path: Path) -> ModelConfig:
    layer = _section(config, "transformer_layer_config", path)
    if layer and algorithm == "EAGLE":
        layer = layer | {"num_hidden_layers": 1}  # whatever it says, this format has one layer
    # Outside the `speculators` format, `model_type` is often just copied from the target.
    family = "qwen3" if layer.get("model_type") == "qwen3" else "llama"
    layer = layer or config
    decoder = parse_config(layer, family, path)
    # The expert keys too may be copied from the target, so the tensors decide.
    if any(map(expert_of, tensors)):
        decoder = replace(decoder, experts=parse_config(layer, "qwen3_moe", path).experts)

    def has(*names: str) -> bool:
        return any(f"layers.0.self_attn.{name}" in tensors for name in names)

    kinds = layer.get("layer_types")
    if not isinstance(kinds, list):
        kinds = ["sliding_attention"] * decoder.layers if layer.get("use_sliding_window") else []
    window = layer.get("sliding_window")
    if window is not None and not (type(window) is int and window > 0):
        raise LoadError(f"{path}: sliding_window must be a positive integer, not {window!r}")
    return replace(
        decoder,
        qkv_bias=decoder.qkv_bias or has("q_proj.bias", "k_proj.bias", "v_proj.bias"),
        head_norms=decoder.head_norms or has("q_norm.weight", "k_norm.weight"),
        windows=tuple(window if kinds[i : i + 1] == ["sliding_attention"] else None for i in range(decoder.layers)),
    )


def _taps(config: dict[str, Any], layers: int, path: Path) -> tuple[int, ...]:
    nested = _section(config, "eagle_config", path)
    if not nested.get("use_aux_hidden_state", True):
        return (layers,)
    # Under `eagle_config` an id names a layer's output. At the top level, as `speculators` has it, a layer's input.
    ids, shift = (nested[LAYER_IDS], 1) if nested.get(LAYER_IDS) else (config.get(LAYER_IDS), 0)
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
