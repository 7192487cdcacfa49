"""Where a quantised model spends its bits. All of it follows from the checkpoint, with no calibration data."""

import re

import numpy as np

from tercel.backends.base import Floats, WeightFormat
from tercel.loader.bit_budget import share_bits
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.experts import ROUTER_SUFFIX

FLOAT_FORMATS: dict[str, WeightFormat] = {"BF16": "bf16", "F16": "f16", "F32": "f32"}
INTEGER_FORMATS: tuple[WeightFormat, ...] = ("int8", "int4")

LATENT_UP_SUFFIX = ".kv_b_proj.weight"  # its layer cuts it into heads, in the model's format

_VOCABULARY = re.compile(r"(embed_tokens\w*|lm_head)\.weight$")
_HEAD = "lm_head.weight"
# These are tiny. An error in a router swaps a whole expert, and one in a delta net's decay stays in its state.
_KEPT_IN_FLOATS = (ROUTER_SUFFIX, ".in_proj_b.weight", ".in_proj_a.weight")
# The exponent of int8's gains. It is below 1, since a large norm weight often makes up for a small input.
_TRUST = 0.6  # the best value for SmolLM2-135M and 1.7B


def format_of(name: str, checkpoint: Checkpoint, fmt: WeightFormat) -> WeightFormat:
    """The format of one tensor, in a model whose format is `fmt`. `int4_formats` gives some of them more bits."""
    if fmt in INTEGER_FORMATS and name.endswith(_KEPT_IN_FLOATS):
        return FLOAT_FORMATS.get(checkpoint.tensors[name].dtype, fmt)
    return fmt


def int4_formats(checkpoint: Checkpoint) -> dict[str, WeightFormat]:
    """The formats of an int4 model's head and layers. An embedding that is only looked up needs no extra bits."""
    shapes = {name: tensor.shape for name, tensor in checkpoint.tensors.items() if len(tensor.shape) == 2}
    layers = {name: shape for name, shape in shapes.items() if not _has_fixed_format(name)}
    head = _HEAD if _HEAD in shapes else "model.embed_tokens.weight"
    return share_bits(layers) | {head: head_format("int4")}


def head_format(fmt: WeightFormat) -> WeightFormat:
    """The format of an LM head. Rounding its weights costs six times as much accuracy as rounding others."""
    return "int6" if fmt == "int4" else fmt


def _has_fixed_format(name: str) -> bool:
    return bool(_VOCABULARY.search(name)) or name.endswith((*_KEPT_IN_FLOATS, LATENT_UP_SUFFIX))


def input_gains(norm: str, checkpoint: Checkpoint, inputs: int) -> Floats | None:
    """Estimate for int8 how large each output of a norm is, from its weights. A few are often 50 times the others.

    The exponent was fitted to language models, so the layers of a draft head get no estimate.
    """
    if not norm.startswith("model.layers."):
        return None
    sizes = np.abs(checkpoint.find(f"{norm}.weight", (inputs,)).read().astype(np.float32))
    return np.asarray(np.maximum(sizes / (np.median(sizes) or 1), 0.25) ** _TRUST, np.float32)
