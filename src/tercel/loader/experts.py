"""The tensors of a mixture of experts.

A `Checkpoint` lists expert i of an MLP as `<mlp>.experts.<i>.gate_proj.weight`, `up_proj` and `down_proj`, and the
router as `<mlp>.gate.weight`. So a rank can read its own experts and no others, however they are stored.
"""

import re

from tercel.models.tensors import Tensors

ROUTER_SUFFIX = ".mlp.gate.weight"

# Tensors of [experts, outputs, inputs], and the matrices that share each expert's outputs.
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_EXPERT = re.compile(r"\.mlp\.experts\.(\d+)\.")


def expert_index(name: str) -> int | None:
    """The number of the expert that a tensor belongs to. None for a dense tensor."""
    found = _EXPERT.search(name)
    return int(found[1]) if found else None


def unstack_experts(tensors: Tensors) -> Tensors:
    """Cut the stacks in which transformers keeps a layer's experts into three matrices for each expert."""
    unstacked = {}
    for name, tensor in tensors.items():
        layer, _, stack = name.rpartition(".mlp.experts.")
        parts = _STACKS.get(stack)
        if not parts or len(tensor.shape) != 3 or tensor.shape[1] % len(parts):
            unstacked[name] = tensor
            continue
        outputs = tensor.shape[1] // len(parts)
        for index in range(tensor.shape[0]):
            for place, part in enumerate(parts):
                rows = range(place * outputs, (place + 1) * outputs)
                unstacked[f"{layer}.mlp.experts.{index}.{part}.weight"] = tensor.part(index, rows)
    return unstacked
