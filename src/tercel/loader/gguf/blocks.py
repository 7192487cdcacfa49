"""GGUF's block formats, read into the coded form with their values unchanged."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType
from gguf.quants import IQ4_NL, MXFP4
from numpy.typing import NDArray

from tercel.backends.coded import Coding

Bytes: TypeAlias = NDArray[np.uint8]
Blocks: TypeAlias = NDArray[np.void]  # records with a format's fields
Arrays: TypeAlias = dict[str, NDArray[Any]]  # fields of a `CodedMatrix`, each with a row for every block

_HALF = "<f2"


@dataclass(frozen=True, slots=True)
class BlockFormat:
    coding: Coding
    layout: np.dtype[np.void]
    decode: Callable[[Blocks], Arrays]


def _layout(**fields: str | int) -> np.dtype[np.void]:
    """A block's fields in order: each is a number's type, or a count of bytes."""
    return np.dtype([(name, ("u1", kind) if isinstance(kind, int) else kind) for name, kind in fields.items()])


def _unpack(packed: NDArray[Any], bits: int, run: int) -> Bytes:
    """Unpack numbers of `bits` bits into a byte each.

    In each `run` of bytes, the lowest bits hold the first `run` numbers, the next bits the next `run`, and so on.
    """
    flat = np.ascontiguousarray(packed).reshape(-1)
    # Moving a run as one item is several times quicker than a loop over its bytes.
    item = np.dtype((np.void, run))
    runs = np.empty((flat.size // run, 8 // bits), item)
    for place in range(8 // bits):
        runs[:, place] = ((flat >> place * bits) & (1 << bits) - 1).view(item)
    return runs.view(np.uint8).reshape(len(packed), -1)


def _joined(low: Bytes, low_bits: int, high: Bytes) -> Bytes:
    high *= 1 << low_bits
    low |= high
    return low


def _less_32(multipliers: Bytes) -> NDArray[np.int8]:
    return multipliers.view(np.int8) - np.int8(32)


def _small_block(blocks: Blocks) -> Arrays:
    """The formats of 32 codes, with or without a fifth bit and a minimum."""
    fields = blocks.dtype.names or ()
    arrays = {"codes": _unpack(blocks["low"], 4, run=16), "scales": blocks["scale"]}
    if "high" in fields:
        high = np.unpackbits(blocks["high"].ravel(), bitorder="little")
        arrays["codes"] = _joined(arrays["codes"], 4, high.reshape(-1, 32))
    if "minimum" in fields:
        arrays["offsets"] = blocks["minimum"]
    return arrays


def _q8_0(blocks: Blocks) -> Arrays:
    codes = blocks["codes"].copy()
    codes ^= 128  # from two's complement
    return {"codes": codes, "scales": blocks["scale"]}


def _mxfp4(blocks: Blocks) -> Arrays:
    # The levels are twice the FP4 values, so a scale is half of 2 ** (exponent - 127).
    scales = np.ldexp(0.5, np.arange(256) - 127).astype(ml_dtypes.bfloat16)
    return {"codes": _unpack(blocks["low"], 4, run=16), "scales": scales[blocks["exponent"]]}


def _q2_k(blocks: Blocks) -> Arrays:
    both = _unpack(blocks["multipliers"], 4, run=16).view(np.int8)
    return {
        "codes": _unpack(blocks["low"], 2, run=32),
        "scales": blocks["scale"],
        "offsets": -blocks["minimum"],
        "multipliers": both[:, :16],
        "minimum_multipliers": both[:, 16:],
    }


def _q3_k(blocks: Blocks) -> Arrays:
    multipliers = _joined(
        _unpack(blocks["low_multipliers"], 4, run=8), 4, _unpack(blocks["high_multipliers"], 2, run=4)
    )
    return {
        "codes": _joined(_unpack(blocks["low"], 2, run=32), 2, _unpack(blocks["high"], 1, run=32)),
        "scales": blocks["scale"],
        "multipliers": _less_32(multipliers),
    }


def _q4_k(blocks: Blocks) -> Arrays:
    # Each of the first four groups' 6-bit multipliers has a byte, whose top two bits belong to a group four later.
    first = np.ascontiguousarray(blocks["first_multipliers"])
    last = _joined(_unpack(blocks["last_multipliers"], 4, run=4), 4, first >> 6)
    both = np.stack([(first & 63).view("<u4"), last.view("<u4")], axis=2).view(np.int8)
    return {
        "codes": _unpack(blocks["low"], 4, run=32),
        "scales": blocks["scale"],
        "offsets": -blocks["minimum"],
        "multipliers": both[:, 0],
        "minimum_multipliers": both[:, 1],
    }


def _q5_k(blocks: Blocks) -> Arrays:
    arrays = _q4_k(blocks)
    return arrays | {"codes": _joined(arrays["codes"], 4, _unpack(blocks["high"], 1, run=32))}


def _q6_k(blocks: Blocks) -> Arrays:
    return {
        "codes": _joined(_unpack(blocks["low"], 4, run=64), 4, _unpack(blocks["high"], 2, run=32)),
        "scales": blocks["scale"],
        "multipliers": blocks["multipliers"].view(np.int8),
    }


def _iq4_xs(blocks: Blocks) -> Arrays:
    multipliers = _joined(
        _unpack(blocks["low_multipliers"], 4, run=1), 4, _unpack(blocks["high_multipliers"], 2, run=1)
    )
    return {"codes": _unpack(blocks["low"], 4, run=16), "scales": blocks["scale"], "multipliers": _less_32(multipliers)}


_Q4_K = Coding(4, 256, offsets="minimums", group=32)
_Q4_K_START: dict[str, str | int] = {"scale": _HALF, "minimum": _HALF, "first_multipliers": 8, "last_multipliers": 4}
FORMATS = {
    GGMLQuantizationType.Q4_0: BlockFormat(Coding(4, 32), _layout(scale=_HALF, low=16), _small_block),
    GGMLQuantizationType.Q4_1: BlockFormat(
        Coding(4, 32, offsets="minimums"), _layout(scale=_HALF, minimum=_HALF, low=16), _small_block
    ),
    GGMLQuantizationType.Q5_0: BlockFormat(Coding(5, 32), _layout(scale=_HALF, high=4, low=16), _small_block),
    GGMLQuantizationType.Q5_1: BlockFormat(
        Coding(5, 32, offsets="minimums"), _layout(scale=_HALF, minimum=_HALF, high=4, low=16), _small_block
    ),
    GGMLQuantizationType.Q8_0: BlockFormat(Coding(8, 32), _layout(scale=_HALF, codes=32), _q8_0),
    GGMLQuantizationType.IQ4_NL: BlockFormat(
        Coding(4, 32, levels=IQ4_NL.kvalues), _layout(scale=_HALF, low=16), _small_block
    ),
    GGMLQuantizationType.MXFP4: BlockFormat(
        Coding(4, 32, "bf16", levels=MXFP4.kvalues), _layout(exponent="u1", low=16), _mxfp4
    ),
    GGMLQuantizationType.Q2_K: BlockFormat(
        Coding(2, 256, offsets="minimums", group=16), _layout(multipliers=16, low=64, scale=_HALF, minimum=_HALF), _q2_k
    ),
    GGMLQuantizationType.Q3_K: BlockFormat(
        Coding(3, 256, group=16), _layout(high=32, low=64, low_multipliers=8, high_multipliers=4, scale=_HALF), _q3_k
    ),
    GGMLQuantizationType.Q4_K: BlockFormat(_Q4_K, _layout(**_Q4_K_START, low=128), _q4_k),
    GGMLQuantizationType.Q5_K: BlockFormat(replace(_Q4_K, bits=5), _layout(**_Q4_K_START, high=32, low=128), _q5_k),
    GGMLQuantizationType.Q6_K: BlockFormat(
        Coding(6, 256, group=16), _layout(low=128, high=64, multipliers=16, scale=_HALF), _q6_k
    ),
    GGMLQuantizationType.IQ4_XS: BlockFormat(
        Coding(4, 256, group=32, levels=IQ4_NL.kvalues),
        _layout(scale=_HALF, high_multipliers=2, low_multipliers=4, low=128),
        _iq4_xs,
    ),
}
