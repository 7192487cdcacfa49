"""GLM-4.7-Flash: DeepSeek-V3 with other defaults, whose config may list the layers that have experts."""

from tercel.core.errors import LoadError
from tercel.models.common import layer_indices
from tercel.models.config import ModelConfig
from tercel.models.deepseek_v3 import read_latent_attention, read_sparse_model
from tercel.models.family import Family
from tercel.models.settings import Settings

_DEFAULTS = {
    "q_lora_rank": 768,
    "routed_scaling_factor": 1.8,
    "first_k_dense_replace": 1,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 202752,
}


def parse(config: Settings) -> ModelConfig:
    config = _DEFAULTS | config
    return read_sparse_model(config, read_latent_attention(config), _dense_layers(config))


def _dense_layers(config: Settings) -> set[int] | None:
    layers = layer_indices(config)
    types = config.get("mlp_layer_types")
    if types is None:  # the published model has first_k_dense_replace
        return None
    if not (isinstance(types, list) and len(types) == len(layers) and all(t in ("dense", "sparse") for t in types)):
        raise LoadError(f"mlp_layer_types must name dense or sparse for each of the {len(layers)} layers")
    return {index for index in layers if types[index] == "dense"}


FAMILY = Family({"Glm4MoeLiteForCausalLM": "glm4_moe_lite"}, parse)
