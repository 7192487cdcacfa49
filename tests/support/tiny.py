"""Tiny random checkpoints, written by transformers."""

import json

from tokenizers import Tokenizer, decoders, models

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def write_tokenizer(folder, vocab_size, first_letter="a"):
    """One letter for each token."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer(models.BPE({chr(ord(first_letter) + index): index for index in range(vocab_size)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_model(folder, family="llama", *, seed=0, dtype="float32", shard_size="1GB", **overrides):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "vocab_size": 96,
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 256,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    config = AutoConfig.for_model(family, **{**sizes, **overrides})
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config)
    # Fresh norms are 1 and fresh biases 0, which would hide a mix-up among them.
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    return write_tokenizer(folder, config.vocab_size)


def edit_config(folder, *removed, **changed):
    path = folder / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps({**config, **changed}))
