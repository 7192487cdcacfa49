"""Every kernel compiles for real GPUs, and fits their shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tercel.backends import cuda
from tests.support.hybrid import FULL, LINEAR, write_hybrid

pytestmark = pytest.mark.toolchains
# For one block, in KB: A100; RTX 30 and A10; RTX 40 and L4; H100; B200; RTX 50.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}
STATE = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    sizes = {"layer_types": [LINEAR, FULL], "vocab_size": 4096, **HEADS, **STATE}
    return write_hybrid(tmp_path_factory.mktemp("target"), moe=True, dtype="bfloat16", **sizes).folder


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits(target, capability):
    limit = SHARED_MEMORY[capability] << 10
    command = [sys.executable, "-m", "tests.cuda.compile_kernels", str(capability), str(limit), target]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    kernels, tiles = json.loads(done.stdout).values()
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    assert {name for name, _ in kernels} == set(re.findall(r"^ +(_[a-z_]+)\[", source, re.MULTILINE))
    assert [(name, need) for name, need in kernels if need > limit] == []
    assert [rows for rows, needs in tiles.items() if min(needs) > limit] == []  # tuning passes over the others
