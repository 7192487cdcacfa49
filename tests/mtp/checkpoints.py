"""Tiny models with their own drafts, built by transformers and saved in the published layouts."""

import random
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from tests.support.oracle import half_cache
from tests.support.tiny import write_tokenizer

VOCABULARY = 96
HIDDEN = 48
TOKENS = random.Random(0).choices(range(VOCABULARY), k=70)
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_EXPERTS = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
}
YARN = {"factor": 8.0, "original_max_position_embeddings": 64, "mscale": 1.3, "mscale_all_dim": 0.8}
_GEMMA = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    "num_key_value_heads": 2,
    "head_dim": 8,
    "global_head_dim": 24,
    "sliding_window": 9,
    "final_logit_softcapping": 8.0,
}
_LARGE_GEMMA = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SHAPES = {
    "deepseek_v3": {
        **_EXPERTS,
        "num_key_value_heads": 4,
        "n_group": 4,
        "topk_group": 2,
        "kv_lora_rank": 20,
        "q_lora_rank": 28,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 12,
        "v_head_dim": 10,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1000.0, **YARN},
    },
    "glm4_moe": {**_EXPERTS, "num_key_value_heads": 2, "head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    # Like E2B: shared KV, wide MLPs, and an embedding for each layer.
    "gemma4_text": {
        **_GEMMA,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 6,
        "vocab_size_per_layer_input": VOCABULARY,
    },
    "gemma4_unified_text": _GEMMA | _LARGE_GEMMA,
}
# Like 26B-A4B.
GEMMA_EXPERTS = {
    **_LARGE_GEMMA,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 20,
}
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 12, "centroid_intermediate_top_k": 5}


@dataclass
class Pair:
    """A target and its draft, in transformers and on disk."""

    target: torch.nn.Module
    draft: torch.nn.Module
    folder: Path
    assistant_folder: Path | None = None

    @property
    def flags(self):
        return {"speculative_draft_model_path": str(self.assistant_folder)} if self.assistant_folder else {}

    @torch.no_grad()
    def draft_logits(self, text, known):
        """The draft's logits after `text`, when the target has read the first `known - 1` tokens."""
        ids = torch.tensor([text])
        if self.assistant_folder:
            output = self.target.model(ids[:, : known - 1], cache=half_cache(), return_shared_kv_states=True)
            state = output.last_hidden_state[:, -1:]
            for index in range(known - 1, len(text)):
                logits, state = _assist(self, ids[:, index, None], state, known - 1, output.shared_kv_states)
            return logits[0, 0].numpy()
        states = self.target.model(ids[:, : known - 1], cache=half_cache()).last_hidden_state
        for end in range(known, len(text) + 1):
            state = _nextn(self, ids[:, 1:end], states, half_cache(MtpCache))[:, -1:]
            states = torch.cat([states, state], 1)
        return self.target.lm_head(state)[0, 0].numpy()


def _assist(pair, tokens, states, position, kv):
    inputs = torch.cat([pair.target.get_input_embeddings()(tokens), states], -1)
    output = pair.draft(inputs_embeds=inputs, position_ids=torch.tensor([[position]]), shared_kv_states=kv)
    return output.logits, output.last_hidden_state


def _nextn(pair, tokens, states, cache=None):
    return pair.draft.forward_layer(0, states, torch.arange(1, tokens.shape[1] + 1)[None], cache, input_ids=tokens)


def randomise(model, spread=0.2):
    """Randomise every tensor. Fresh norms and scales are 1 and fresh biases 0, which would hide a mix-up."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                tensor.normal_(1.0 if "norm" in name or "scal" in name else 0.0, spread)
            else:
                tensor.copy_(torch.randperm(len(tensor)))
    return model.eval()


def text_config(family, **overrides):
    return AutoConfig.for_model(family, **_COMMON | SHAPES[family] | overrides)


def write_pair(folder, family, *, trained=False, assistant=None, **overrides):
    """Write a target and its draft. `assistant` has values for the assistant's config."""
    torch.manual_seed(0)
    torch.set_num_threads(1)  # quicker at this size
    spread = 0.1 if trained else 0.2
    target = randomise(AutoModelForCausalLM.from_config(text_config(family, **overrides)), spread)
    if family.startswith("gemma"):
        draft = _make_assistant(family, overrides, assistant or {})
        pair = Pair(target, randomise(draft, spread), folder / "target", folder / "assistant")
    else:
        pair = Pair(target, randomise(MtpModel(target, 1), spread), folder / "target")
    if trained:
        _train(pair)
    target.save_pretrained(pair.folder)
    write_tokenizer(pair.folder, VOCABULARY)
    if pair.assistant_folder:
        pair.draft.save_pretrained(pair.assistant_folder)
    else:
        edit_tensors(pair.folder, lambda tensors: tensors.update(_nextn_tensors(pair)))
    return pair


def _make_assistant(family, overrides, options):
    sizes = {
        "hidden_size": 20,
        "intermediate_size": 36,
        "num_attention_heads": 6,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": False,
        "enable_moe_block": False,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    }
    text = text_config(family, **overrides | sizes)
    kind = family.replace("_text", "_assistant")
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, text_config=text, backbone_hidden_size=HIDDEN, **options)
    )


def _nextn_tensors(pair):
    tensors = {
        "embed_tokens.weight": pair.target.model.embed_tokens.weight,
        "shared_head.head.weight": pair.target.lm_head.weight,
    }
    for name, tensor in pair.draft.layers[0].state_dict().items():
        name = name.removeprefix("mtp_block.").replace("post_norm.", "shared_head.norm.")
        if not name.startswith("mlp.experts."):
            tensors[name] = tensor
            continue
        parts = ("gate", "up") if name.endswith("gate_up_proj") else ("down",)
        for index, stacked in enumerate(tensor):
            for part, matrix in zip(parts, stacked.chunk(len(parts)), strict=True):
                tensors[f"mlp.experts.{index}.{part}_proj.weight"] = matrix
    layer = pair.target.config.num_hidden_layers
    return {f"model.layers.{layer}.{name}": tensor.detach().clone() for name, tensor in tensors.items()}


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def pattern(first, length):
    """Counting in sevens. It repeats only after 96 tokens, so there is nothing to look up."""
    return [(first + 7 * index) % VOCABULARY for index in range(length)]


def _train(pair, steps=30, length=12):
    optimizer = torch.optim.Adam({*pair.target.parameters(), *pair.draft.parameters()}, lr=0.01)
    for _ in range(steps):
        ids = torch.tensor([pattern(first, length + 2) for first in torch.randperm(VOCABULARY)[:12].tolist()])
        if pair.assistant_folder:
            output = pair.target.model(ids[:, :length], return_shared_kv_states=True)
            drafted, _ = _assist(pair, ids[:, 1:-1], output.last_hidden_state, length, output.shared_kv_states)
        else:
            output = pair.target.model(ids[:, :length])
            drafted = pair.target.lm_head(_nextn(pair, ids[:, 1:-1], output.last_hidden_state))
        logits = pair.target.lm_head(output.last_hidden_state)
        optimizer.zero_grad()
        (cross_entropy(logits.mT, ids[:, 1:-1]) + cross_entropy(drafted.mT, ids[:, 2:])).backward()
        optimizer.step()
