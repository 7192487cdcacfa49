"""gpt-oss. The converter gives the gate and the up projection a stack each, biases included."""

import numpy as np

from tercel.loader.gguf.file import MAX_TOKENS, MAX_WIDTH, GgufFile
from tercel.loader.gguf.settings import expert_settings, layer_types, usual_settings
from tercel.loader.gguf.tensors import Infos, computed, misshapen, renamed
from tercel.loader.gguf.translation import Translation
from tercel.loader.tensor_names import owners, pop_tensor
from tercel.models.settings import Settings
from tercel.models.tensors import Tensors

_NAMES = {
    "attn_sinks": "self_attn.sinks",
    "ffn_gate_exps.bias": "mlp.experts.gate_proj_bias",
    "ffn_up_exps.bias": "mlp.experts.up_proj_bias",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
}


def _settings(file: GgufFile) -> Settings:
    settings = usual_settings(file, "GptOssForCausalLM") | expert_settings(file, "num_local_experts")
    file.only("rope.freq_base_swa", settings["rope_parameters"]["rope_theta"])
    return settings | {
        "intermediate_size": file.size("expert_feed_forward_length", most=MAX_WIDTH),
        "sliding_window": file.size("attention.sliding_window", most=MAX_TOKENS),
        "layer_types": layer_types(file, settings["num_hidden_layers"], period=2),
        "rope_parameters": {"truncate": False} | settings["rope_parameters"],  # older files do not say
    }


def _tensors(infos: Infos, settings: Settings) -> Tensors:
    tensors = renamed(infos, _NAMES)
    for experts in owners(tensors, ".gate_proj_bias"):
        gate = pop_tensor(tensors, f"{experts}.gate_proj_bias")
        up = pop_tensor(tensors, f"{experts}.up_proj_bias")
        if len(up.shape) != 2 or up.shape != gate.shape:
            raise misshapen(f"{experts}.up_proj_bias", up.shape)
        shape = (up.shape[0], 2 * up.shape[1])
        tensors[f"{experts}.gate_up_proj_bias"] = computed(shape, lambda *halves: np.hstack(halves), gate, up)
    return tensors


TRANSLATIONS = {"gpt-oss": Translation(_settings, _tensors)}
