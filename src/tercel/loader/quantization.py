"""Where a quantised model spends its bits. All of it follows from the checkpoint, with no calibration data."""

import re

import numpy as np

from tercel.backends.base import Floats, WeightFormat
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.expert_layouts import router_name

FLOAT_FORMATS: dict[str, WeightFormat] = {"BF16": "bf16", "F16": "f16", "F32": "f32"}

# An early down projection makes the huge activations of the first token, which every later layer attends to.
_DELICATE = re.compile(r"(embed_tokens|lm_head)\.weight$|^model\.layers\.[0-2]\.mlp\.down_proj")
_AFTER_NORM = re.compile(r"(model\.layers\.\d+)\.(self_attn\.q|mlp\.gate)_proj")
# The first that exists counts: in Gemma, the usual name is that of another norm.
_NORMS = {"self_attn.q": ["input_layernorm"], "mlp.gate": ["pre_feedforward_layernorm", "post_attention_layernorm"]}
_TRUST = 0.6  # a large weight often makes up for a small input; this exponent was best for SmolLM2-135M and 1.7B


def format_of(name: str, checkpoint: Checkpoint, fmt: WeightFormat) -> WeightFormat:
    """A router is never quantised: it is tiny, and an error in it swaps a whole expert."""
    if fmt in ("int8", "int4") and name.endswith(f"{router_name('')}.weight"):
        return FLOAT_FORMATS.get(checkpoint.tensors[name].dtype, fmt)
    return delicate_format(fmt) if _DELICATE.search(name) else fmt


def delicate_format(fmt: WeightFormat) -> WeightFormat:
    """Of an embedding, an LM head, and the few other matrices that int4 harms most."""
    return "int8" if fmt == "int4" else fmt


def input_gains(name: str, checkpoint: Checkpoint, inputs: int) -> Floats | None:
    """The weights of the norm before this matrix, over their median. A few are often 50 times the others."""
    if found := _AFTER_NORM.match(name):
        for kind in _NORMS[found[2]]:
            if (norm := checkpoint.tensors.get(f"{found[1]}.{kind}.weight")) and norm.shape == (inputs,):
                sizes = np.abs(norm.read().astype(np.float32))
                return np.asarray(np.maximum(sizes / (np.median(sizes) or 1), 0.25) ** _TRUST, np.float32)
    return None
