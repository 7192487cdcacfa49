"""Random EAGLE and EAGLE-3 heads, in the layouts that SafeAILab and SpecForge publish."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tercel.cache.groups import CacheSpec
from tercel.core.step import ROOT, Step
from tercel.loader.config import read_config
from tercel.loader.folders import read_json
from tercel.models.executor import Executor
from tests.support.running import span_in


def write_head(folder, target_folder, algorithm="EAGLE3", *, seed=0, edit=None, **config):
    """Write a float32 head for the model in `target_folder`, and return `folder`.

    `config` goes into config.json. `draft_vocab_size`, `num_hidden_layers` and the sizes also shape the tensors.
    With `num_experts`, every layer has experts in the manner of Qwen3-MoE.
    `edit` is called with the dictionary of tensors, and may change it before it is saved.
    """
    target = read_config(Path(target_folder))
    cache = next(layer.cache for layer in target.layers if isinstance(layer.cache, CacheSpec))
    stored = read_json(Path(target_folder) / "config.json")
    stored = stored.get("text_config", stored)
    rng = np.random.default_rng(seed)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": target.vocab_size,
        "hidden_size": target.hidden_size,
        "intermediate_size": stored["intermediate_size"],
        "num_hidden_layers": 1,
        "num_attention_heads": stored["num_attention_heads"],
        "num_key_value_heads": cache.kv_heads,
        "head_dim": cache.head_dim,
        "rms_norm_eps": 1e-5,
        **config,
    }
    experts = config.get("num_experts", 0)
    if experts:
        config = {"num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True, **config}
    mlps = [f"mlp.experts.{index}" for index in range(experts)] or ["mlp"]
    hidden = config["hidden_size"]
    mlp = config["moe_intermediate_size" if experts else "intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    eagle3 = algorithm == "EAGLE3"
    shapes = {}
    for index in range(config["num_hidden_layers"]):
        name = "midlayer" if eagle3 and config["num_hidden_layers"] == 1 else f"layers.{index}"
        inputs = 2 * hidden if eagle3 and index == 0 else hidden
        layer = {
            "self_attn.q_proj": (queries, inputs),
            "self_attn.k_proj": (keys, inputs),
            "self_attn.v_proj": (keys, inputs),
            "self_attn.o_proj": (hidden, queries),
            **{f"{prefix}.{part}": (mlp, hidden) for prefix in mlps for part in ("gate_proj", "up_proj")},
            **{f"{prefix}.down_proj": (hidden, mlp) for prefix in mlps},
            **({"mlp.gate": (experts, hidden)} if experts else {}),
            "post_attention_layernorm": (hidden,),
        }
        if eagle3 or index > 0:
            layer["input_layernorm"] = (hidden,)
        if eagle3 and index == 0:
            layer["hidden_norm"] = (hidden,)
        shapes |= {f"{name}.{part}.weight": shape for part, shape in layer.items()}
    draft_size = config.get("draft_vocab_size")
    if eagle3:
        shapes |= {"fc.weight": (hidden, 3 * target.hidden_size), "norm.weight": (hidden,)}
        if draft_size:
            shapes["lm_head.weight"] = (draft_size, hidden)
    else:
        shapes |= {"fc.weight": (hidden, 2 * hidden), "fc.bias": (hidden,)}

    def random(shape):
        values = rng.standard_normal(shape, np.float32)
        return values / shape[1] ** 0.5 if len(shape) == 2 else 1 + values / 4

    tensors = {name: random(shape) for name, shape in shapes.items()}
    if draft_size:
        tokens = np.sort(rng.choice(target.vocab_size, draft_size, replace=False))
        tensors |= {"d2t": tokens - np.arange(draft_size), "t2d": np.isin(np.arange(target.vocab_size), tokens)}
    if edit:
        edit(tensors)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def draft_logits(head, features, tokens, steps):
    """The logits of a chain of drafts, [steps, columns], as the engine would ask for them.

    The first pass is a causal run over `features`. Each later pass adds one tree node, with the next of `tokens`.
    """
    ops = head.backend
    length = len(features)
    executor = Executor.alone(head, len(tokens) // 4 + 1, 4)
    states = head.fuse(ops.from_numpy(np.ascontiguousarray(features, np.float32)))
    span = span_in(executor, 0, length, tokens[:length])
    row = length - 1
    logits = []
    for depth in range(steps):
        states = executor.forward(Step([span], [row], features=states)).hidden
        logits.append(head.logits(states)[0].copy())
        if depth + 1 < steps:
            span = span_in(executor, length, 0, [tokens[length + depth]], range(ROOT, depth))
            row = 0
    return np.array(logits)
