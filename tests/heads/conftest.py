import pytest
import torch
import transformers

from tercel.backends import create_backend
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import read_config
from tercel.loader.eagle import load_head
from tercel.loader.weights import CheckpointWeights
from tercel.models.causal_lm import CausalLM


@pytest.fixture(scope="package")
def target(tmp_path_factory):
    """The folder of a random Llama with 8 layers, 96 tokens and a width of 64."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=64,
        intermediate_size=80,
        num_hidden_layers=8,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    folder = tmp_path_factory.mktemp("target")
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture
def load(target):
    def load(folder, device="cpu", fmt="f32", token_ids=None):
        checkpoint = Checkpoint(target)
        model = CausalLM(CheckpointWeights(checkpoint, create_backend(device, 1), "f32"), read_config(target))
        return load_head(Checkpoint(folder), fmt, model, checkpoint, token_ids)

    return load
