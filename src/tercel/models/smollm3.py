"""SmolLM3: Llama with no rotation in every few layers (NoPE). Those layers may have a sliding window."""

from dataclasses import replace

from tercel.core.errors import LoadError
from tercel.layers.rotary import Rotary
from tercel.models.common import layer_indices, read_attention, read_layer, read_mlp, read_model, read_windows
from tercel.models.config import ModelConfig
from tercel.models.family import Family
from tercel.models.settings import Settings, size

_DEFAULTS = {"rope_theta": 2e6, "max_position_embeddings": 32768, "tie_word_embeddings": True}


def parse(config: Settings) -> ModelConfig:
    config = _DEFAULTS | config
    attention = read_attention(config, bias=bool(config.get("attention_bias")))
    mlp = read_mlp(config, bias=bool(config.get("mlp_bias")))
    unrotated = _unrotated_layers(config)
    layers = []
    for index, window in enumerate(read_windows(config, sliding=unrotated if config.get("use_sliding_window") else ())):
        rotary = Rotary.identity(attention.head_dim) if index in unrotated else attention.rotary
        layers.append(read_layer(config, replace(attention, rotary=rotary, window=window), mlp))
    return read_model(config, layers)


def _unrotated_layers(config: Settings) -> set[int]:
    layers = layer_indices(config)
    rotates = config.get("no_rope_layers")  # despite its name, a 1 marks a layer that has RoPE
    if rotates is None:
        interval = size(config, "no_rope_layer_interval", 4)
        return set(layers[interval - 1 :: interval])
    if not (isinstance(rotates, list) and len(rotates) >= len(layers) and all(entry in (0, 1) for entry in rotates)):
        raise LoadError(f"no_rope_layers must have a 0 or a 1 for each of the {len(layers)} layers")
    return {index for index in layers if not rotates[index]}


FAMILY = Family({"SmolLM3ForCausalLM": "smollm3"}, parse)
