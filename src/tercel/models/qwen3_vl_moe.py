"""The text model of Qwen3-VL-MoE, which is a Qwen3-MoE whose published experts are transposed."""

from tercel.models import qwen3_moe
from tercel.models.config import ModelConfig
from tercel.models.family import Family
from tercel.models.qwen3_vl import text_settings
from tercel.models.settings import Settings, only
from tercel.models.tensors import Tensors, unstack_transposed


def parse(whole: Settings) -> ModelConfig:
    config = {"norm_topk_prob": True} | text_settings(whole)
    only(config, "norm_topk_prob", True)
    return qwen3_moe.parse(config)


def map_tensors(tensors: Tensors, config: ModelConfig) -> Tensors:
    """Unstack the experts if they are [experts, inputs, outputs]. The loader unstacks those of the other layout."""
    gate_up, down = (
        next((tensor.shape for name, tensor in tensors.items() if name.endswith(f".experts.{stack}")), ())
        for stack in ("gate_up_proj", "down_proj")
    )
    # One stack's matrices may be square, which hides their layout. Both cannot be, so both shapes are tested.
    if not gate_up[1:2] == down[2:] == (config.hidden_size,):
        return tensors
    size = down[1]
    tensors = unstack_transposed(tensors, "gate_up_proj", {"gate_proj": slice(size), "up_proj": slice(size, None)})
    return unstack_transposed(tensors, "down_proj", {"down_proj": slice(None)})


FAMILY = Family({"Qwen3VLMoeForConditionalGeneration": "qwen3_vl_moe"}, parse, map_tensors)
