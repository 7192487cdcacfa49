"""A tiny chat model whose bytes are the same on every machine.

The pinned heads and packed matrices were made for exactly these weights, so the weights must never change.
"""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HIDDEN_SIZE = 32
END_TOKEN = 256
VOCAB_SIZE = 259
_DISTINCT_ROWS = 263  # longer matrices repeat their rows, so that their packed files compress
_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% if think %}<think>{% endif %}{% endif %}"
)


def write_model(folder, mlp_size=64, layers=4, norm_spread=0.25):
    """Write a Llama with one token for each byte, and return `folder`."""
    folder.mkdir(parents=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": mlp_size,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "eos_token_id": END_TOKEN,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": _TEMPLATE}))
    _tokenizer().save(str(folder / "tokenizer.json"))
    save_file(_weights(mlp_size, layers, norm_spread), folder / "model.safetensors")
    return folder


def _tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def _weights(mlp_size, layers, norm_spread):
    random = np.random.RandomState(0)  # NumPy promises never to change this generator's numbers

    def matrix(outputs, inputs, largest):
        levels = random.randint(-128, 128, (_DISTINCT_ROWS, inputs), np.int32)
        return (np.resize(levels, (outputs, inputs)) * largest / 128).astype(np.float32)

    def norm():
        return 1 + matrix(1, HIDDEN_SIZE, norm_spread)[0]

    # With large embeddings, the last token tells much about the next, and a head learns in seconds.
    weights = {
        "model.embed_tokens": matrix(VOCAB_SIZE, HIDDEN_SIZE, 4),
        "model.norm": norm(),
        "lm_head": matrix(VOCAB_SIZE, HIDDEN_SIZE, 1),
    }
    for layer in range(layers):
        parts = {f"self_attn.{name}_proj": matrix(HIDDEN_SIZE, HIDDEN_SIZE, 0.25) for name in "qkvo"}
        parts["mlp.gate_proj"] = matrix(mlp_size, HIDDEN_SIZE, 0.25)
        parts["mlp.up_proj"] = matrix(mlp_size, HIDDEN_SIZE, 0.25)
        parts["mlp.down_proj"] = matrix(HIDDEN_SIZE, mlp_size, 0.25)
        parts["input_layernorm"] = norm()
        parts["post_attention_layernorm"] = norm()
        weights |= {f"model.layers.{layer}.{name}": tensor for name, tensor in parts.items()}
    return {f"{name}.weight": tensor for name, tensor in weights.items()}
