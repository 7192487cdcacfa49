"""Every kernel compiles for real GPUs, with Llama-3.1-8B's attention heads, and fits their shared memory."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tercel.backends import cuda
from tests.support.heads import write_head
from tests.support.tiny import write_model

pytestmark = pytest.mark.triton
SHARED_MEMORY = {80: 163 << 10, 90: 227 << 10}  # for one block
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
WIDTHS = {"vocab_size": 4096, "hidden_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    target = write_model(tmp_path_factory.mktemp("target"), "qwen3_moe", dtype="bfloat16", **HEADS, **WIDTHS)
    head = write_head(tmp_path_factory.mktemp("head"), target, draft_vocab_size=2048)

    def compile_for(capability):
        command = [sys.executable, "-m", "tests.cuda.compile_kernels", str(capability), target, head]
        done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        return json.loads(done.stdout)

    with ThreadPoolExecutor() as compilers:
        return dict(zip(SHARED_MEMORY, compilers.map(compile_for, SHARED_MEMORY), strict=True))


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits(compiled, capability):
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"^ +(_\w+)\[", source, re.MULTILINE))
    kernels, tiles = compiled[capability].values()
    assert {name for name, _ in kernels} == launched
    assert max(need for _, need in kernels) <= SHARED_MEMORY[capability]
    assert all(need <= estimate for estimate, need in tiles)  # the estimate decides which tiles are tried
