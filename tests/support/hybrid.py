"""Tiny Qwen3.5 checkpoints with their MTP layers, built from transformers' modules and saved as Qwen publishes them."""

import functools
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.tiny import write_tokenizer

VOCABULARY = 96
LINEAR = "linear_attention"
FULL = "full_attention"
_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "layer_types": [LINEAR, LINEAR, FULL, LINEAR],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "max_position_embeddings": 2048,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [2, 1, 1]},
}
_DENSE = {"intermediate_size": 96}
_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 40,
}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}


class MtpLayer(nn.Module):
    """transformers has no such module. This one is a model of one full-attention layer, behind the join."""

    def __init__(self, text_config):
        super().__init__()
        settings = text_config.to_dict() | {"num_hidden_layers": 1, "layer_types": [FULL]}
        self.model = AutoModel.from_config(type(text_config)(**settings))
        del self.model.embed_tokens
        hidden = text_config.hidden_size
        self.pre_fc_norm_embedding = type(self.model.norm)(hidden, text_config.rms_norm_eps)
        self.pre_fc_norm_hidden = type(self.model.norm)(hidden, text_config.rms_norm_eps)
        self.fc = nn.Linear(2 * hidden, hidden, bias=False)

    def forward(self, embedded, states):
        joined = torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(states)], -1)
        return self.model(inputs_embeds=self.fc(joined), use_cache=False).last_hidden_state

    def published_tensors(self):
        return {f"mtp.{name.removeprefix('model.')}": tensor for name, tensor in self.state_dict().items()}


@dataclass
class Hybrid:
    """A model and its MTP layer, in transformers and on disk."""

    model: nn.Module
    mtp: MtpLayer | None
    folder: Path

    @property
    def text_model(self):
        return getattr(self.model.model, "language_model", self.model.model)

    def states(self, ids):
        return self.text_model(ids, use_cache=False).last_hidden_state

    @torch.no_grad()
    def logits(self, text):
        return self.model.lm_head(self.states(torch.tensor([text])))[0].float().numpy()

    @torch.no_grad()
    def draft_logits(self, text, known):
        """The MTP layer's logits after `text`, when the target has read the first `known - 1` tokens."""
        ids = torch.tensor([text])
        states = self.states(ids[:, : known - 1])
        for end in range(known, len(text) + 1):
            state = self.mtp(self.text_model.embed_tokens(ids[:, 1:end]), states)[:, -1:]
            states = torch.cat([states, state], 1)
        return self.model.lm_head(state)[0, 0].numpy()


def write_hybrid(folder, *, moe=False, wrapped=False, mtp=True, stacked=True, dtype="float32", seed=0, **overrides):
    """Write a random model and its tokenizer. `wrapped` adds a vision tower, and `overrides` change the text config.

    The config counts an MTP layer even without `mtp`, as those of most fine-tuned checkpoints do.
    """
    hybrid = _build(folder, moe, wrapped, mtp, seed, overrides)
    return _save(hybrid, stacked, dtype)


def train_hybrid(folder, *, moe=False, wrapped=False, mtp=True, steps=60, seed=0, **overrides):
    """Write a model that has learnt `synthetic_text`, together with its MTP layer."""
    hybrid = _build(folder, moe, wrapped, mtp, seed, overrides, spread=0.3)
    _train(hybrid, steps, random.Random(seed))
    return _save(hybrid, stacked=True, dtype="float32")


def trained_hybrid():
    """A dense model whose MTP drafts are accepted on `synthetic_text`. A process trains it once: do not change it."""
    return _trained()[0]


def synthetic_text(seed, length):
    """Words of 3 to 6 tokens, each mostly followed by the next of a cycle. Words share tokens, so context matters."""
    lexicon = random.Random(0)
    words = [lexicon.choices(range(VOCABULARY), k=lexicon.randint(3, 6)) for _ in range(32)]
    rng = random.Random(seed)
    word = rng.randrange(len(words))
    text = []
    while len(text) < length:
        text += words[word]
        word = (word + rng.choices((1, 5, 11), weights=(6, 3, 1))[0]) % len(words)
    return text[:length]


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


@functools.cache
def _trained():
    scratch = tempfile.TemporaryDirectory()  # removed when the process ends
    return train_hybrid(Path(scratch.name)), scratch


def _build(folder, moe, wrapped, mtp, seed, overrides, spread=1.0):
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # quicker at this size
    family = "qwen3_5_moe" if moe else "qwen3_5"
    settings = _TEXT | (_EXPERTS if moe else _DENSE) | {"mtp_num_hidden_layers": 1} | overrides
    settings["rope_parameters"] = dict(settings["rope_parameters"])  # transformers adds to it
    text = AutoConfig.for_model(f"{family}_text", num_hidden_layers=len(settings["layer_types"]), **settings)
    if wrapped:
        outer = {"vision_config": _VISION, "tie_word_embeddings": text.tie_word_embeddings}
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, text_config=text, **outer))
    else:
        model = AutoModelForCausalLM.from_config(text)
    _randomise(model, spread)
    return Hybrid(model, _randomise(MtpLayer(text), spread) if mtp else None, folder)


@torch.no_grad()
def _randomise(module, spread):
    """Fresh norms are all alike, which would hide a mix-up. Heads get short and long memories, so old tokens count."""
    for name, parameter in module.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-4.0, 0.0)
        elif name.endswith("linear_attn.norm.weight"):
            parameter.normal_(1.0, 0.2 * spread)
        elif name.endswith(("dt_bias", "conv1d.weight")):
            parameter.normal_(0.0, 0.6)
        else:
            parameter.normal_(0.0, (0.2 if parameter.ndim == 1 else 0.15) * spread)
    return module.eval()


def _train(hybrid, steps, rng, length=24):
    modules = nn.ModuleList(filter(None, (hybrid.model, hybrid.mtp)))
    optimizer = torch.optim.Adam(modules.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.2, steps)
    head = hybrid.model.lm_head
    for _ in range(steps):
        ids = torch.tensor([synthetic_text(rng.random(), length + 3) for _ in range(8)])
        states = hybrid.states(ids[:, :length])
        loss = cross_entropy(head(states).mT, ids[:, 1 : length + 1])
        for ahead in (1, 2) if hybrid.mtp else ():  # the second step teaches the layer to read its own states
            states = hybrid.mtp(hybrid.text_model.embed_tokens(ids[:, ahead : length + ahead]), states)
            loss += cross_entropy(head(states).mT, ids[:, ahead + 1 : length + ahead + 1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def _save(hybrid, stacked, dtype):
    """The modules are left in float32, with the values that were saved."""
    modules = nn.ModuleList(filter(None, (hybrid.model, hybrid.mtp)))
    parameters = list(modules.parameters())  # buffers, such as the rotary frequencies, are not rounded
    for parameter in parameters:
        parameter.data = parameter.data.to(getattr(torch, dtype))
    hybrid.model.save_pretrained(hybrid.folder, save_original_format=False)

    def complete(tensors):
        tensors.update(hybrid.mtp.published_tensors() if hybrid.mtp else {})
        for name in [name for name in tensors if ".mlp.experts." in name and not stacked]:
            experts, _, kind = name.rpartition(".")
            parts = ("gate", "up") if kind == "gate_up_proj" else ("down",)
            for index, matrices in enumerate(tensors.pop(name)):
                for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                    tensors[f"{experts}.{index}.{part}_proj.weight"] = matrix.clone()

    edit_tensors(hybrid.folder, complete)
    write_tokenizer(hybrid.folder, hybrid.text_model.config.vocab_size)
    for parameter in parameters:
        parameter.data = parameter.data.float()
    return hybrid
