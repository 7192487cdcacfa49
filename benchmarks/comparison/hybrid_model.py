"""A checkpoint of random weights in Qwen3.5-2B's layout, for measuring what its steps cost."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tercel.loader.dummy import RandomValues

from .conversion import write_word_tokenizer

NAME = "Qwen3.5-2B-random"
VOCABULARY = 248320
_SIZES = {
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": True,
    "num_hidden_layers": 24,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
}


def write_checkpoint(folder: Path) -> None:
    """Write the text model alone, with no MTP layer. transformers names the tensors, and Tercel fills them."""
    import torch
    from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

    rope = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
    config = Qwen3_5TextConfig(architectures=["Qwen3_5ForCausalLM"], dtype="bfloat16", rope_parameters=rope, **_SIZES)
    with torch.device("meta"):
        model = Qwen3_5ForCausalLM(config)
    values = RandomValues()
    tensors = {}
    for name, parameter in model.named_parameters():
        tensor = values.tensor(name, tuple(parameter.shape))
        is_offset = name.endswith("norm.weight") and ".linear_attn." not in name  # stored less 1
        tensors[name] = np.zeros_like(tensor) if is_offset else tensor
    config.save_pretrained(folder)
    write_word_tokenizer(folder, VOCABULARY)
    unfinished = folder / "model.partial"
    save_file(tensors, unfinished, metadata={"format": "pt"})
    unfinished.replace(folder / "model.safetensors")
