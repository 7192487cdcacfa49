"""The ways in which checkpoints store experts, brought to one: Qwen3-MoE's, with three matrices for each expert."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tercel.loader.checkpoint import StoredTensor

_SPELLINGS = {
    ".block_sparse_moe.": ".mlp.",
    # Mixtral
    ".w1.weight": ".gate_proj.weight",
    ".w3.weight": ".up_proj.weight",
    ".w2.weight": ".down_proj.weight",
    # GraniteMoe
    ".mlp.router.layer.": ".mlp.gate.",
    ".mlp.router.": ".mlp.gate.",
    ".mlp.input_linear.weight": ".mlp.experts.gate_up_proj",
    ".mlp.output_linear.weight": ".mlp.experts.down_proj",
}
# Tensors of [experts, outputs, inputs], and the matrices that share each expert's outputs.
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_GEMMA_STACK = re.compile(r"(layers\.\d+)\.experts\.")
_EXPERT = re.compile(r"(.+)\.mlp\.experts\.(\d+)\.")


def router_name(layer: str) -> str:
    return f"{layer}.mlp.gate"


def expert_name(layer: str, index: int) -> str:
    return f"{layer}.mlp.experts.{index}"


def expert_of(name: str) -> tuple[str, int] | None:
    """The layer and the expert that a tensor belongs to. None for a dense tensor."""
    found = _EXPERT.match(name)
    return (found[1], int(found[2])) if found else None


def in_common_layout(name: str, tensor: "StoredTensor") -> Iterator[tuple[str, "StoredTensor"]]:
    """The tensor under its common name, or the matrices that are stacked in it."""
    if ".block_sparse_moe." in name:
        for spelling, common in _SPELLINGS.items():
            name = name.replace(spelling, common)
    name = _GEMMA_STACK.sub(r"\1.mlp.experts.", name).replace(".router.proj.", ".mlp.gate.")
    layer, _, stack = name.rpartition(".mlp.experts.")
    parts = _STACKS.get(stack)
    if not parts or len(tensor.shape) != 3 or tensor.shape[1] % len(parts):
        yield name, tensor
        return
    experts = tensor.shape[0]
    outputs = tensor.shape[1] // len(parts)
    for index in range(experts):
        for place, part in enumerate(parts):
            yield f"{expert_name(layer, index)}.{part}.weight", tensor.part(index, place * outputs, outputs)
