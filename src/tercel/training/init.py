"""The shape and the initial weights of a new head.

An EAGLE-3 head sees its token only through attention. From random weights, most of a short run goes into learning to
attend to the row's own token, and then to copy from the context. So the weights are set up to do both from the start.
Each KV head has two query heads: one attends to its own row, and the other is an induction head, which attends to
the rows that follow earlier occurrences of the row's token.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tercel.loader.eagle.config import LAYER_IDS
from tercel.models.config import ModelConfig
from tercel.models.settings import Settings
from tercel.training.recipes import Recipe

OUTPUT_MAP = "output_map"  # between the head's state and the target's LM head; folded into `lm_head` at the end
# The initial attention scores: for a row's own key, and for the key that follows an earlier occurrence of its token.
_SELF_SCORE = 12.0
_MATCH_SCORE = 9.0
_SELF_GAIN = 0.8
_COPY_GAIN = 0.4
_FEATURE_GAIN = 0.5
_LOGIT_SPREAD = 1.5


class HeadShape(NamedTuple):
    """The sizes of a new head's one layer, and the target's layers that it taps."""

    hidden_size: int
    mlp_size: int
    kv_heads: int
    head_dim: int
    taps: tuple[int, ...]

    @property
    def heads(self) -> int:
        return 2 * self.kv_heads


def head_shape(target: ModelConfig, recipe: Recipe) -> HeadShape:
    hidden = target.hidden_size
    head_dim = 128 if hidden >= 256 else max(hidden // 16 * 8, 4)
    # The values are wide, because they carry the token. transformers wants the heads to divide the hidden size.
    most_kv_heads = min(max(2 * hidden // (3 * head_dim), 1), recipe.most_kv_heads)
    last = target.num_layers - 1
    return HeadShape(
        hidden_size=hidden,
        mlp_size=min(hidden * 8 // 3 // 32 * 32 or 32, recipe.most_mlp_size),
        kv_heads=max(count for count in range(1, most_kv_heads + 1) if hidden % (2 * count) == 0),
        head_dim=head_dim,
        taps=(min(1, last), target.num_layers * 2 // 3, last),
    )


def head_config(target: ModelConfig, recipe: Recipe) -> Settings:
    """A new head's config.json, as SGLang reads it. Only the draft vocabulary is still missing."""
    shape = head_shape(target, recipe)
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": target.vocab_size,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.mlp_size,
        "hidden_act": "silu",
        "num_hidden_layers": 1,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "max_position_embeddings": target.context_length,
        "rope_theta": 1e8,  # so large that the slower half of the pairs hardly rotates, and can match at any distance
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "fc_norm": True,
        "norm_output": True,
        "eagle_config": {"use_aux_hidden_state": True, LAYER_IDS: [tap - 1 for tap in shape.taps]},
    }


def initialise(
    tensors: Mapping[str, Tensor],
    shape: HeadShape,
    embedding: Tensor,
    lm_head: Tensor,
    features: Tensor,
    tokens: Tensor,
) -> None:
    """Fill `tensors`. `features` is a sample of the target's, and `tokens` has the token at each of its rows."""
    hidden = shape.hidden_size
    head_dim = shape.head_dim
    half = shape.head_dim // 2

    def put(name: str, value: Tensor) -> None:
        tensors[f"{name}.weight"].copy_(value)

    def normed(x: Tensor) -> Tensor:
        return normalize(x.float(), dim=-1) * float(x.shape[-1] ** 0.5)

    # Embeddings share a large mean, which says nothing about the token.
    sample = normed(embedding[:: len(embedding) // 8192 + 1])
    mean = normalize(sample.mean(0), dim=0)
    centre = torch.eye(hidden) - torch.outer(mean, mean)
    centre /= (sample @ centre).square().mean().sqrt()

    # A few of the target's dimensions are far larger than the rest.
    parts = normed(features.unflatten(1, (-1, hidden)))
    scales = (parts.square().mean(0) + 1e-3).rsqrt()
    for index, scale in enumerate(scales):
        put(f"fc_norm.{index}", scale)
    inputs = (parts * scales).flatten(1)

    # The state's first dimensions get a code for the previous token, which is regressed from the lowest tap.
    code = _rotation(half, hidden) @ centre
    fc = _rotation(hidden, inputs.shape[1])
    fc[:half] = 0
    fc[:half, :hidden] = _regress(inputs[:, :hidden], normed(embedding[tokens]) @ code.T)
    put("fc", fc * _FEATURE_GAIN)

    # Axes: KV head, query head of its group, pair member, fast or slow half of the pairs, pair, token or state, input.
    queries = torch.zeros(shape.kv_heads, 2, 2, 2, half // 2, 2, hidden)
    keys = torch.zeros(shape.kv_heads, 2, 2, half // 2, 2, hidden)
    own = (_SELF_SCORE * head_dim**0.5 / half) ** 0.5
    match = (_MATCH_SCORE * head_dim**0.5 / half) ** 0.5
    for index in range(shape.kv_heads):
        identity = (_rotation(half, hidden) @ centre).view(2, -1, hidden)
        queries[index, 0, :, 0, :, 0] = own * identity
        keys[index, :, 0, :, 0] = own * identity
        queries[index, 1, :, 1, :, 0] = match * code.view(2, -1, hidden)
        keys[index, :, 1, :, 1] = match * torch.eye(half, hidden).view(2, -1, hidden)
    values = _rotation(shape.kv_heads * head_dim, hidden)
    outputs = [_SELF_GAIN * _rotation(hidden, len(values)), _COPY_GAIN * values.T]
    put("layers.0.self_attn.q_proj", queries.view(-1, 2 * hidden))
    put("layers.0.self_attn.k_proj", keys.view(-1, 2 * hidden))
    put("layers.0.self_attn.v_proj", torch.cat([values @ centre, torch.zeros_like(values)], 1))
    put("layers.0.self_attn.o_proj", torch.stack([part.view(hidden, -1, head_dim) for part in outputs], 2).flatten(1))

    for name in ("gate_proj", "up_proj"):
        put(f"layers.0.mlp.{name}", torch.randn(shape.mlp_size, hidden) / hidden**0.5)
    # With a tied LM head, a copied embedding now raises the logit of its own token.
    put(OUTPUT_MAP, torch.eye(hidden) * _LOGIT_SPREAD / lm_head[: len(sample)].float().norm(dim=1).mean())


def _rotation(outputs: int, inputs: int) -> Tensor:
    return torch.nn.init.orthogonal_(torch.empty(outputs, inputs))


def _regress(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Fit the matrix that maps inputs to outputs, by ridge regression."""
    gram = inputs.T @ inputs + 0.02 * len(inputs) * torch.eye(inputs.shape[1])
    solution: Tensor = torch.linalg.solve(gram, inputs.T @ outputs)
    return solution.T
