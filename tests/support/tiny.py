"""Tiny random checkpoints, written by transformers."""

import json

from tokenizers import Tokenizer, decoders, models

EXPERT_FAMILIES = {
    "granitemoe": {
        "num_local_experts": 8,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
        "logits_scaling": 0.7,
    },
    "mixtral": {"num_local_experts": 8},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 40},
}
SIZES = {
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
    "pad_token_id": None,
}


def write_tokenizer(folder, vocab_size, first_letter="a"):
    """Write a tokenizer with one letter for each token."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer(models.BPE({chr(ord(first_letter) + index): index for index in range(vocab_size)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_model(folder, family="llama", *, seed=0, dtype="float32", shard_size="1GB", published=True, **overrides):
    """Write a model and its tokenizer. With `published` off, the experts are stacked, as transformers holds them."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = dict(SIZES)
    if family in EXPERT_FAMILIES:
        sizes |= {"num_experts_per_tok": 3, **EXPERT_FAMILIES[family]}
    config = AutoConfig.for_model(family, **{**sizes, **overrides})
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config)
    # Fresh norms are 1 and fresh biases 0, which would hide a mix-up among them.
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size, save_original_format=published)
    return write_tokenizer(folder, config.vocab_size)


def edit_config(folder, *removed, **changed):
    path = folder / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps({**config, **changed}))
