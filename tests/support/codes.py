"""Random quantised matrices, in every coding that files have."""

import ml_dtypes
import numpy as np
import pytest

from tercel.backends.coded import CodedMatrix, Coding

LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 127)
CODINGS = [
    Coding(8, 64, "f32"),
    Coding(8, 64, "bf16", "zero_points"),
    Coding(6, 64),
    Coding(5, 64),
    Coding(4, 64, "f16", "zero_points"),
    Coding(8, 32),
    Coding(5, 32),
    Coding(5, 32, offsets="minimums"),
    Coding(4, 32),
    Coding(4, 32, offsets="minimums"),
    Coding(4, 32, "f32", "zero_points"),
    Coding(4, 32, "bf16", levels=LEVELS),
    Coding(6, 256, group=16),
    Coding(5, 256, offsets="minimums", group=32),
    Coding(4, 256, offsets="minimums", group=32),
    Coding(4, 256, group=32, levels=LEVELS),
    Coding(3, 256, group=16),
    Coding(2, 256, offsets="minimums", group=16),
]
DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}
every_coding = pytest.mark.parametrize("coding", CODINGS, ids=lambda c: f"{c.bits}-{c.block}-{c.group}-{c.offsets}")


def coded(coding, outputs, inputs, seed=0, ordered=False):
    rng = np.random.default_rng(seed)
    blocks = (outputs, -(-inputs // coding.block))
    dtype = DTYPES[coding.scale_format]
    scales = (rng.standard_normal(blocks) / 2**coding.bits / (64 if coding.group else 1) / 30).astype(dtype)
    offsets = {
        "none": None,
        "minimums": (rng.standard_normal(blocks) / (64 if coding.group else 1) / 60).astype(dtype),
        "zero_points": rng.integers(0, 2**coding.bits + 1, blocks).astype(dtype),
    }[coding.offsets]
    multipliers = rng.integers(-128, 128, (2, outputs, inputs // coding.group), np.int8) if coding.group else [None] * 2
    return CodedMatrix(
        coding,
        rng.integers(0, 2**coding.bits, (outputs, inputs), np.uint8),
        scales,
        offsets,
        multipliers[0] % 64 if coding.group and coding.offsets == "minimums" else multipliers[0],
        multipliers[1] if coding.offsets == "minimums" else None,
        rng.permutation(inputs).astype(np.int32) if ordered else None,
    )
