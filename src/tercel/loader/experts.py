"""The tensors of a mixture of experts.

A `Checkpoint` lists expert i of an MLP as `<mlp>.experts.<i>.gate_proj.weight`, `up_proj` and `down_proj`, and the
router as `<mlp>.gate.weight`. So a rank can read its own experts and no others, however they are stored.
"""

import re

from tercel.models.tensors import Tensors, respell

ROUTER_SUFFIX = ".mlp.gate.weight"

# The older names, which several families and their draft heads share.
_SPARSE_BLOCK = ".block_sparse_moe."
_SPARSE_BLOCK_SPELLINGS = {
    _SPARSE_BLOCK: ".mlp.",
    ".w1.weight": ".gate_proj.weight",
    ".w3.weight": ".up_proj.weight",
    ".w2.weight": ".down_proj.weight",
    ".mlp.router.layer.": ".mlp.gate.",
    ".mlp.router.": ".mlp.gate.",
    ".mlp.input_linear.weight": ".mlp.experts.gate_up_proj",
    ".mlp.output_linear.weight": ".mlp.experts.down_proj",
}
# Stacked tensors of [experts, outputs, inputs], and the projections into which each expert's outputs are split.
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_EXPERT = re.compile(r"\.mlp\.experts\.(\d+)\.")


def expert_index(name: str) -> int | None:
    """The number of the expert that a tensor belongs to. None for a dense tensor."""
    found = _EXPERT.search(name)
    return int(found[1]) if found else None


def respell_experts(tensors: Tensors) -> Tensors:
    """Move the tensors of every `block_sparse_moe` under `mlp`, with the usual names."""
    respelled: Tensors = {}
    for name, tensor in tensors.items():
        respelled |= respell({name: tensor}, _SPARSE_BLOCK_SPELLINGS if _SPARSE_BLOCK in name else {})
    return respelled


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
