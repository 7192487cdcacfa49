"""Qwen3.5 and its successors.

The converter has added 1 to the norms. It also reorders a delta net's value heads, and stores -exp(A_log).
"""

from pathlib import Path

import numpy as np

from tercel.backends.base import StoredArray
from tercel.core.errors import LoadError
from tercel.loader.gguf.file import MAX_WIDTH, GgufFile
from tercel.loader.gguf.settings import expert_settings, usual_settings
from tercel.loader.gguf.tensors import Infos, computed, cut, renamed, reordered, swapped, unfuse_attention
from tercel.loader.gguf.translation import Translation
from tercel.models.qwen3_5 import split_gates
from tercel.models.settings import Settings
from tercel.models.tensors import StoredTensor, Tensors, respell

_NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_AROUND_MTP = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head.norm": "norm",
}


def _dense(file: GgufFile, architecture: str = "Qwen3_5ForCausalLM") -> Settings:
    settings = usual_settings(file, architecture)
    value_heads = file.size("ssm.time_step_rank")
    settings |= {
        "linear_num_key_heads": file.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": file.size("ssm.state_size"),
        "linear_value_head_dim": file.size("ssm.inner_size", most=MAX_WIDTH) // value_heads,
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel"),
        "full_attention_interval": file.size("full_attention_interval", 4),
    }
    queries = settings["num_attention_heads"] * settings["head_dim"]
    if max(queries, settings["linear_num_key_heads"] * settings["linear_key_head_dim"]) > MAX_WIDTH:
        raise file.error(f"its heads have more than {MAX_WIDTH} dimensions in all")
    key = "attention.recurrent_layers"
    if file.get(key) is not None:
        recurrent = file.for_each_layer(key, settings["num_hidden_layers"], least=0, most=1)
        settings["layer_types"] = ["linear_attention" if entry else "full_attention" for entry in recurrent]
    return settings


def _with_experts(file: GgufFile) -> Settings:
    return (_dense(file, "Qwen3_5MoeForCausalLM") | expert_settings(file, "num_experts")) | {
        "moe_intermediate_size": file.size("expert_feed_forward_length", most=MAX_WIDTH),
        "shared_expert_intermediate_size": file.size("expert_shared_feed_forward_length", most=MAX_WIDTH),
    }


def _tensors(infos: Infos, settings: Settings) -> Tensors:
    heads = settings["linear_num_value_heads"]
    width = heads * settings["linear_value_head_dim"]
    infos = unfuse_attention(infos, rows_per_query=2)  # each query has a gate
    infos = cut(infos, "attn_qkv_gate", lambda layer, rows: {"attn_qkv": rows - width, "attn_gate": width})
    infos = cut(infos, "ssm_beta_alpha", lambda layer, rows: {"ssm_beta": heads, "ssm_alpha": heads})
    tensors = _regrouped(renamed(infos, _NAMES), settings)
    file = infos["token_embd.weight"].file
    tensors = {name: _restored(name, tensor, file) for name, tensor in tensors.items()}
    tensors = split_gates(tensors, settings["num_attention_heads"], settings["head_dim"])
    return _with_mtp_names(tensors, settings)


def _regrouped(tensors: Tensors, settings: Settings) -> Tensors:
    """Put the value heads that share a key head side by side again. In the file they are interleaved."""
    key_heads = settings["linear_num_key_heads"]
    turns = (settings["linear_num_value_heads"] // key_heads, key_heads)
    if turns[0] == 1:
        return tensors
    values = swapped((*turns, settings["linear_value_head_dim"]), 0, 1)
    first_value = 2 * key_heads * settings["linear_key_head_dim"]
    channels = [*range(first_value), *(first_value + row for row in values)]
    tensors = reordered(tensors, channels, ".in_proj_qkv.weight", ".conv1d.weight")
    tensors = reordered(tensors, values, ".in_proj_z.weight")
    tensors = reordered(tensors, values, ".out_proj.weight", axis=1)
    return reordered(tensors, swapped(turns, 0, 1), ".in_proj_b.weight", ".in_proj_a.weight", ".A_log", ".dt_bias")


def _restored(name: str, tensor: StoredTensor, file: Path) -> StoredTensor:
    if name.endswith(".A_log"):
        return StoredTensor(tensor.shape, "F32", lambda: _a_log(tensor.read(), file))
    if name.endswith(".conv1d.weight"):  # the converter drops an axis of size 1 from this tensor and the next
        return computed((tensor.shape[0], 1, *tensor.shape[1:]), np.asarray, tensor)
    if name.endswith(".shared_expert_gate.weight") and len(tensor.shape) == 1:
        return computed((1, *tensor.shape), np.asarray, tensor)
    return tensor


def _a_log(rates: StoredArray, file: Path) -> StoredArray:
    decays = -rates.astype(np.float64)
    if not (decays > 0).all():
        raise LoadError(f"{file} is damaged: a tensor ssm_a has a value that is not negative")
    return np.asarray(np.log(decays), np.float32)


def _with_mtp_names(tensors: Tensors, settings: Settings) -> Tensors:
    for index in range(settings["num_nextn_predict_layers"]):
        layer = f"model.layers.{settings['num_hidden_layers'] + index}."
        around = {f"{layer}{old}.": f"mtp.{new}." for old, new in _AROUND_MTP.items() if not index}
        tensors = respell(tensors, around | {layer: f"mtp.layers.{index}."})
    return tensors


TRANSLATIONS = {"qwen35": Translation(_dense, _tensors), "qwen35moe": Translation(_with_experts, _tensors)}
