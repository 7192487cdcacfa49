"""How int4 shares its spare bits among a model's matrices.

Each part of a layer does about the same share of the harm in any model, whatever its size. So a bit does the most
good in a part that has few weights, such as the keys and values of grouped heads, or the attention beside many experts.
Only names and shapes count, so the model's size is known before a weight is read.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from tercel.backends.base import WeightFormat
from tercel.loader.experts import expert_index

SPARE_BITS = 0.5  # for each weight, on average. Q4_K_M spends at least this much beyond int4's 4.25.
_FORMATS: tuple[WeightFormat, ...] = ("int4", "int5", "int6")
_HARM_LEFT_BY_A_BIT = 0.25  # the rounding error halves, and the harm goes with its square

# Projections that run as one matrix have one role, and so one format.
_ROLES = {
    "q_proj": "query",
    "q_a_proj": "query",
    "q_b_proj": "query",
    "k_proj": "key_value",
    "v_proj": "key_value",
    "kv_a_proj_with_mqa": "key_value",
    "in_proj_qkv": "key_value",
    "in_proj_z": "key_value",
    "gate_proj": "gate_up",
    "up_proj": "gate_up",
    "down_proj": "down",
}
# Percentages of the KL divergence that comes of rounding a whole layer: the mean of the three SmolLM2 models.
_HARMS = {"query": 5, "key_value": 22, "gate_up": 38, "down": 27}
_OTHER_HARM = 8  # that of the attention's output projection
_LAST_MLP_FACTOR = 4  # its errors go straight into the logits
_LAYER = re.compile(r"layers\.(\d+)\.")


class _Part(NamedTuple):
    """The matrices that have one role in a layer. Its routed experts are one part, since they run as one group."""

    layer: int
    role: str
    routed: bool


def share_bits(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, WeightFormat]:
    """Give each matrix a format. One bit after another goes to the part where it saves the most harm for its size."""
    parts = {name: _part_of(name) for name in shapes}
    sizes = Counter[_Part]()
    for name, part in parts.items():
        sizes[part] += math.prod(shapes[name])
    last_layer = max((part.layer for part in sizes), default=0)
    offers = [
        (_harm(part, last_layer) * _HARM_LEFT_BY_A_BIT**bits / size, part)
        for part, size in sizes.items()
        for bits in range(len(_FORMATS) - 1)
    ]
    spare = SPARE_BITS * sizes.total()
    extra_bits = Counter[_Part]()
    for _, part in sorted(offers, reverse=True):  # of equal offers the deeper wins, which is the more delicate
        if sizes[part] <= spare:
            spare -= sizes[part]
            extra_bits[part] += 1
    return {name: _FORMATS[extra_bits[part]] for name, part in parts.items()}


def _part_of(name: str) -> _Part:
    layer = _LAYER.search(name)
    projection = name.removesuffix(".weight").rpartition(".")[2]
    return _Part(int(layer[1]) if layer else 0, _ROLES.get(projection, projection), expert_index(name) is not None)


def _harm(part: _Part, last_layer: int) -> int:
    in_last_mlp = part.layer == last_layer and part.role in ("gate_up", "down")
    return _HARMS.get(part.role, _OTHER_HARM) * (_LAST_MLP_FACTOR if in_last_mlp else 1)
