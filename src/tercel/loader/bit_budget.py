"""Chooses which matrices of an int4 model get 5 or 6 bits, within a fixed budget.

Each kind of projection causes about the same share of the quantisation error in any model, whatever its size. So an
extra bit does the most good in a projection that has few weights, such as the keys and values of grouped-query
attention, or the attention beside many experts. The choice depends only on names and shapes, so the model's size is
known before a weight is read.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from tercel.backends.base import WeightFormat
from tercel.loader.experts import expert_index

_SPARE_BITS = 0.5  # for each weight, on average. Q4_K_M spends at least this much beyond int4's 4.25.
NARROW_FORMATS: tuple[WeightFormat, ...] = ("int4", "int5", "int6")
_HARM_LEFT_BY_A_BIT = 0.25  # a bit halves the rounding error, and the KL divergence goes with its square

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
# Each role's harm: its percentage of the KL divergence from rounding a whole layer, averaged over three SmolLM2 models.
_HARMS = {"query": 5, "key_value": 22, "gate_up": 38, "down": 27}
_OTHER_HARM = 8  # that of the attention's output projection
_LAST_MLP_FACTOR = 4  # the last MLP's errors go straight into the logits
_LAYER = re.compile(r"layers\.(\d+)\.")


class _Part(NamedTuple):
    """The matrices that have one role in a layer. Its routed experts are one part, since they run as one group."""

    layer: int
    role: str
    routed: bool


def share_bits(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, WeightFormat]:
    """Give each matrix a format. Extra bits go, greedily, to the parts where they remove the most harm per weight."""
    parts = {name: _part_of(name) for name in shapes}
    sizes = Counter[_Part]()
    for name, part in parts.items():
        sizes[part] += math.prod(shapes[name])
    last_layer = max((part.layer for part in sizes), default=0)
    offers = [
        (_harm(part, last_layer) * _HARM_LEFT_BY_A_BIT**bits / size, part)
        for part, size in sizes.items()
        for bits in range(len(NARROW_FORMATS) - 1)
    ]
    spare = _SPARE_BITS * sizes.total()
    extra_bits = Counter[_Part]()
    for _, part in sorted(offers, reverse=True):  # in a tie the later layer wins, since it is more sensitive
        if sizes[part] <= spare:
            spare -= sizes[part]
            extra_bits[part] += 1
    return {name: NARROW_FORMATS[extra_bits[part]] for name, part in parts.items()}


def _part_of(name: str) -> _Part:
    layer = _LAYER.search(name)
    projection = name.removesuffix(".weight").rpartition(".")[2]
    return _Part(int(layer[1]) if layer else 0, _ROLES.get(projection, projection), expert_index(name) is not None)


def _harm(part: _Part, last_layer: int) -> int:
    in_last_mlp = part.layer == last_layer and part.role in ("gate_up", "down")
    return _HARMS.get(part.role, _OTHER_HARM) * (_LAST_MLP_FACTOR if in_last_mlp else 1)
