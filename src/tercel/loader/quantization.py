"""Where a quantised model spends its bits. All of it follows from the checkpoint, with no calibration data."""

import re

import numpy as np

from tercel.backends.base import Floats, WeightFormat
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.experts import ROUTER_SUFFIX

FLOAT_FORMATS: dict[str, WeightFormat] = {"BF16": "bf16", "F16": "f16", "F32": "f32"}
INTEGER_FORMATS: tuple[WeightFormat, ...] = ("int8", "int4")

# An early down projection makes the huge activations of the first token, which every later layer attends to.
_DELICATE = re.compile(r"(embed_tokens|lm_head)\.weight$|^model\.layers\.[0-2]\.mlp\.down_proj")
# These are tiny. An error in a router swaps a whole expert, and one in a delta net's decay stays in its state.
_KEPT_IN_FLOATS = (ROUTER_SUFFIX, ".in_proj_b.weight", ".in_proj_a.weight")
_TRUST = 0.6  # a large weight often makes up for a small input; this exponent was best for SmolLM2-135M and 1.7B


def format_of(name: str, checkpoint: Checkpoint, fmt: WeightFormat) -> WeightFormat:
    """The format of one tensor, in a model whose format is `fmt`."""
    if fmt in INTEGER_FORMATS and name.endswith(_KEPT_IN_FLOATS):
        return FLOAT_FORMATS.get(checkpoint.tensors[name].dtype, fmt)
    return delicate_format(fmt) if _DELICATE.search(name) else fmt


def delicate_format(fmt: WeightFormat) -> WeightFormat:
    """The format of an embedding, an LM head, and the few other matrices that int4 harms most."""
    return "int8" if fmt == "int4" else fmt


def input_gains(norm: str, checkpoint: Checkpoint, inputs: int) -> Floats | None:
    """Estimate how large each output of a norm is, from its weights. A few are often 50 times the others.

    The exponent was fitted to language models, so the layers of a draft head get no estimate.
    """
    if not norm.startswith("model.layers."):
        return None
    sizes = np.abs(checkpoint.find(f"{norm}.weight", (inputs,)).read().astype(np.float32))
    return np.asarray(np.maximum(sizes / (np.median(sizes) or 1), 0.25) ** _TRUST, np.float32)
