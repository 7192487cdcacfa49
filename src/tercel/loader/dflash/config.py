"""Reads a block drafter's shape from the config.json of z-lab, SpecForge, DeepSpec or `speculators`."""

from dataclasses import replace
from pathlib import Path

from tercel.core.algorithms import Algorithm
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.layers.block_attention import BlockAttentionConfig
from tercel.layers.block_convolution import BlockConvolutionConfig
from tercel.layers.rotary import rope_settings
from tercel.loader.config import naming
from tercel.loader.dflash.variants import flat_settings
from tercel.loader.eagle.config import check_target
from tercel.loader.folders import read_json
from tercel.loader.quantised.methods import read_method
from tercel.models.common import FULL, SLIDING, layer_indices, read_attention, read_mlp, read_norm_eps
from tercel.models.config import ModelConfig
from tercel.models.dflash.config import DFlashConfig, MarkovConfig, SelectorConfig
from tercel.models.settings import Settings, count, number, size

_QWEN3_HEAD_DIM = 128
_CAUSAL_KEYS = ("is_causal", "causal", "causal_head")  # of z-lab, vLLM and JetSpec


def check_placement(algorithm: Algorithm, config: EngineConfig) -> None:
    if config.ranks > 1:
        raise LoadError(f"a {algorithm.name} draft takes one rank: --tp-size and --attn-dp-size must be 1")


def read_dflash_config(folder: Path, algorithm: Algorithm, target: ModelConfig) -> DFlashConfig:
    """Read a block drafter's config, and check it against its target."""
    path = folder / "config.json"
    stored = read_json(path)
    read_method(stored, path)  # refuses the quantised formats that cannot be read
    with naming(path):
        settings = flat_settings(stored)
        config = _parse(settings, algorithm, target.num_layers)
    check_target("hidden size", config.hidden_size, target.hidden_size, path)
    check_target("vocabulary", config.vocab_size, target.vocab_size, path)
    # TorchSpec writes both keys, and then `num_target_layers` counts the taps, not the target's layers.
    layers = settings.get("target_num_hidden_layers", settings.get("num_target_layers", target.num_layers))
    check_target("layer count", layers, target.num_layers, path)
    return config


def _parse(settings: Settings, algorithm: Algorithm, target_layers: int) -> DFlashConfig:
    vocab_size = size(settings, "vocab_size")
    mask_token = settings["mask_token_id"]
    if type(mask_token) is not int or not 0 <= mask_token < vocab_size:
        raise LoadError(f"mask_token_id must be a token of the vocabulary of {vocab_size}, not {mask_token!r}")
    is_dspark = algorithm.name == "DSPARK"
    # SpecForge's DSpark drafts from its anchor even if shift_label is false.
    shifted = is_dspark or settings.get("shift_label")
    capped = settings.get("final_logit_softcapping")
    config = DFlashConfig(
        vocab_size=vocab_size,
        hidden_size=size(settings, "hidden_size"),
        norm_eps=read_norm_eps(settings),
        attentions=_attentions(settings),
        mlp=read_mlp(settings),
        taps=_taps(settings, target_layers),
        block_size=size(settings, "block_size", 7 if is_dspark else 16),
        mask_token=mask_token,
        anchor_drafts=bool(settings.get("sample_from_anchor", shifted)),
        draft_vocab_size=size(settings, "draft_vocab_size", vocab_size),
        embedding_scale=number(settings, "input_embedding_scale", 1.0),
        logit_scale=number(settings, "output_multiplier", 1.0),
        logit_cap=number(settings, "final_logit_softcapping", 1.0) if capped else None,
        convolution=_convolution(settings),
        link=_link(settings),
    )
    if not config.drafts:
        raise LoadError("block_size 1 leaves nothing to draft")
    return config


def _attentions(settings: Settings) -> tuple[BlockAttentionConfig, ...]:
    layers = layer_indices(settings)
    kinds = settings.get("layer_types") or [FULL for _ in layers]
    if len(kinds) != len(layers) or not set(kinds) <= {FULL, SLIDING}:
        raise LoadError(f"layer_types must name {FULL} or {SLIDING} for each of {len(layers)} layers, not {kinds!r}")
    if settings.get("use_swa") and SLIDING not in kinds:
        raise LoadError(f"use_swa is not supported without {SLIDING} in layer_types")
    full = read_attention(
        _without_copied_rope(settings),
        bias=bool(settings.get("attention_bias")),
        default_head_dim=_QWEN3_HEAD_DIM if settings.get("model_type") == "qwen3" else None,
    )
    attentions = []
    for kind in kinds:
        usually_causal = kind == SLIDING and not settings.get("sliding_window_non_causal")
        causal = next((settings[key] for key in _CAUSAL_KEYS if key in settings), usually_causal)
        window = size(settings, "sliding_window") if kind == SLIDING else None
        attentions.append(BlockAttentionConfig(replace(full, window=window), bool(causal)))
    return tuple(attentions)


def _without_copied_rope(settings: Settings) -> Settings:
    """Return the settings with whole heads rotated, if `rope_dim` says so.

    A config may copy its target's `partial_rotary_factor`. Engines disagree on whether that applies to the draft, so
    without `rope_dim` it is left in place, for `read_attention` to refuse.
    """
    rope = rope_settings(settings)
    if SLIDING in rope:
        raise LoadError("rope_parameters for each type of layer are not supported")
    if "rope_dim" not in rope:
        return settings
    if rope["rope_dim"] != settings.get("head_dim"):
        raise LoadError(f"rope_dim {rope['rope_dim']!r} is not supported, since it is not head_dim")
    return settings | {"rope_scaling": rope | {"partial_rotary_factor": 1.0}}


def _taps(settings: Settings, target_layers: int) -> tuple[int, ...]:
    """Read the taps. `target_layer_ids` names layers' outputs, and `speculators`' key names their inputs."""
    key = "target_layer_ids" if "target_layer_ids" in settings else "aux_hidden_state_layer_ids"
    if key not in settings:
        return _spread_taps(len(layer_indices(settings)), target_layers)
    ids = settings[key]
    if not (ids and isinstance(ids, list) and all(type(index) is int for index in ids)):
        raise LoadError(f"{key} must be a list of integers, not {ids!r}")
    taps = tuple(index + 1 if key == "target_layer_ids" else index for index in ids)
    if not all(0 <= tap <= target_layers for tap in taps):
        raise LoadError(f"it was made for another target: {key} is {ids}, and this target has {target_layers} layers")
    return taps


def _spread_taps(draft_layers: int, target_layers: int) -> tuple[int, ...]:
    """One tap for each draft layer, evenly from the output of layer 1 to that of the third layer from the end."""
    if draft_layers == 1:
        return (target_layers // 2 + 1,)
    if target_layers < 4:
        raise LoadError(f"it needs target_layer_ids for a target of only {target_layers} layers")
    return tuple(round(1 + index * (target_layers - 4) / (draft_layers - 1)) + 1 for index in range(draft_layers))


def _convolution(settings: Settings) -> BlockConvolutionConfig | None:
    if not count(settings, "conv_kernel_size"):
        return None
    hidden_size = size(settings, "hidden_size")
    group_size = size(settings, "conv_group_size")
    if hidden_size % group_size:
        raise LoadError("conv_group_size must divide hidden_size")
    return BlockConvolutionConfig(hidden_size, size(settings, "conv_kernel_size"), group_size)


def _link(settings: Settings) -> MarkovConfig | SelectorConfig | None:
    markov_rank = count(settings, "markov_rank")
    selector_rank = count(settings, "selector_rank")
    if markov_rank and selector_rank:
        raise LoadError("markov_rank together with selector_rank is not supported")
    if markov_rank:
        return MarkovConfig(markov_rank, gated=settings.get("markov_head_type") == "gated")
    return SelectorConfig(selector_rank, size(settings, "selector_top_k")) if selector_rank else None
