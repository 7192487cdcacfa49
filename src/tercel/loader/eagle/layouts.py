"""The tensor names of the published layouts (SafeAILab, SpecForge and `speculators`), brought to one spelling."""

from typing import Literal, TypeAlias

from tercel.loader.checkpoint import Checkpoint

Algorithm: TypeAlias = Literal["EAGLE", "EAGLE3"]

_PREFIXES = {
    "midlayer.": "layers.0.",
    "aux_norm_low.": "fc_norm.0.",
    "aux_norm_mid.": "fc_norm.1.",
    "aux_norm_high.": "fc_norm.2.",
    # EAGLE in the `speculators` format
    "transformer.": "layers.0.",
    "fusion_fc.": "fc.",
    "pre_lm_head_layernorm.": "norm.",
}


def common_name(name: str) -> str:
    name = name.removeprefix("model.")
    prefix = next((prefix for prefix in _PREFIXES if name.startswith(prefix)), None)
    return _PREFIXES[prefix] + name.removeprefix(prefix) if prefix else name


def head_algorithm(checkpoint: Checkpoint) -> Algorithm | None:
    """The kind of head, or None for an ordinary model. It goes by the tensors, since many heads' configs say Llama."""
    names = set(map(common_name, checkpoint.tensors))
    if names & {"layers.0.hidden_norm.weight", "d2t"}:
        return "EAGLE3"
    # An ordinary model has a final norm, so a head that lost its `fc` is still reported as a damaged head.
    has_layer = "layers.0.self_attn.q_proj.weight" in names
    has_norms = bool(names & {"norm.weight", "layers.0.input_layernorm.weight"})
    return "EAGLE" if "fc.weight" in names or (has_layer and not has_norms) else None
