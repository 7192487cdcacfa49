"""Damages GGUF files and opens them under a memory cap: `python -m tests.gguf.fuzz ROUNDS SCRATCH FILE...`.

Anything but a LoadError that names the file ends the run.
"""

import json
import math
import os
import random
import resource
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

from tercel.core.errors import LoadError
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import read_config
from tercel.loader.gguf.header import read_header
from tests.gguf.editing import read_file, write_file

_ROOM = 512 << 20
_VALUES = [None, 0, 1, 3, -1, 4096, 2**20, 2**31, 2**62, 0.5, 1e-40, 1e38, math.nan, math.inf, True, "text", [1], ["a"]]


def damage_bytes(rng, original, path):
    content = bytearray(original.read_bytes())
    at = rng.randrange(min(tensor.offset for tensor in read_header(original).tensors.values()))
    match rng.randrange(4):
        case 0:
            del content[rng.choice([at, len(content) - at - 32]) :]
        case 1:
            content[at] ^= 1 << rng.randrange(8)
        case 2:
            content[at : at + 8] = rng.choice([bytes(8), b"\xff" * 8, rng.randbytes(8)])
        case 3:
            del content[at]
    path.write_bytes(content)


def damage_values(rng, original, path):
    metadata, tensors = read_file(original)
    keys = [key for key in metadata if key.startswith(metadata["general.architecture"])]
    for key in rng.sample(keys, rng.randint(1, 2)):
        metadata[key] = rng.choice(_VALUES)
    write_file(path, metadata, tensors)


def damage_tensors(rng, original, path):
    metadata, tensors = read_file(original)
    name = rng.choice(list(tensors))
    tensor = tensors[name]
    tensors[name] = rng.choice([None, tensor.ravel(), tensor[None], tensor.T, tensor[:1], np.full_like(tensor, np.nan)])
    write_file(path, metadata, tensors)


def open_model(path):
    """The tensors come first, as they do for a draft, so that the config's checks cannot shield them."""
    for name, tensor in Checkpoint(path).tensors.items():
        assert tensor.read().shape == tensor.shape, (path, name)
    read_config(path)


def main(rounds, scratch, *originals):
    os.environ["XDG_CACHE_HOME"] = scratch
    open_model(Path(originals[0]))  # so that every import and thread comes before the cap
    cap = psutil.Process().memory_info().vms + _ROOM
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    outcomes = Counter()
    for index, original in enumerate(originals):
        for seed in range(int(rounds)):
            rng = random.Random(f"{index} {seed}")
            path = Path(scratch, f"{index}-{seed}.gguf")
            rng.choice([damage_bytes, damage_values, damage_values, damage_tensors])(rng, Path(original), path)
            try:
                open_model(path)
                outcomes["read"] += 1
            except LoadError as error:
                if str(path) not in str(error):
                    raise
                outcomes["refused"] += 1
            path.unlink()
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
