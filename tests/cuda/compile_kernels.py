"""Compiles the kernels for a GPU that is not there, at real models' shapes, and prints their shared memory.

Usage: python -m tests.cuda.compile_kernels CAPABILITY SHARED_MEMORY TARGET, outside the interpreter's mode.
"""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from tercel.backends.base import AttentionSpec
from tercel.backends.coded import Coding
from tercel.backends.cuda import device, products, tiles
from tercel.backends.cuda.backend import CudaBackend
from tercel.backends.cuda.matrices import Matrix
from tercel.core.step import ROOT, Span, Step
from tercel.runner.graph import startup
from tests.support.codes import LEVELS, coded
from tests.support.interpreter import Interpreter
from tests.support.running import start

CODINGS = [
    Coding(4, 64, "f16", "zero_points"),
    Coding(4, 256, offsets="minimums", group=32),
    Coding(6, 256, group=16),
    Coding(4, 32, "bf16", levels=LEVELS),
]
# Heads, KV heads and their size: Llama-3.1-8B, gpt-oss, Gemma 4's full layers and DeepSeek-V3. TARGET has Qwen3.5's.
ATTENTIONS = [(32, 8, 128), (64, 8, 64), (32, 4, 512), (128, 1, 576)]
INPUTS = 4096


def launch_attentions(ops):
    step = Step([Span([range(4)], 64, 30, 1, [0, 0], [ROOT])], ())
    for heads, kv_heads, dim in ATTENTIONS:
        latent = kv_heads == 1
        sinks = np.zeros(heads, np.float32) if dim == 64 else None
        norm = ops.make_norm(np.ones(dim, np.float32), 1e-6) if dim == 512 else None
        spec = AttentionSpec(0, heads, kv_heads, dim, np.ones(32, np.float32), value_norm=norm, sinks=sinks)
        store = ops.make_latent_store(1, dim, 4, 16) if latent else ops.make_kv_store(1, kv_heads, dim, 4, 16)
        qkv = torch.empty(2, (heads + (2 - latent) * kv_heads) * dim)
        ops.attend(qkv, ops.make_attention(spec), ops.prepare(step, store))


def launch_other_kernels(ops):
    """All that must fit, since nothing else takes their place."""
    x = torch.empty(16, INPUTS, dtype=torch.bfloat16)
    reference = tiles.REFERENCE.within(ops.device.shared_memory)
    for index, coding in enumerate(CODINGS):
        matrix = ops.matrix_from_codes([coded(coding, 64, INPUTS, ordered=index == 0)])
        products.multiply(x, matrix, None, reference)
        if index < 2:
            ops.grouped_linear(x, ops.make_group([matrix]), np.zeros(16, np.int32))
    products.multiply(x.float(), Matrix(torch.empty(64, INPUTS), INPUTS), None, tiles.FLOAT32)
    rows = torch.empty(2, 256)
    ops.route_sigmoid(rows, 8, True, rows[0], 8, 4, 2.5)
    ops.geglu(rows)
    ops.clamped_swiglu(rows, 7.0, 1.7)
    ops.soft_cap(rows, 30.0)


def main(capability, shared_memory, target):
    class Absent(Interpreter):
        def __init__(self):
            super().__init__()
            self.shared_memory = int(shared_memory)

        def capture(self, regions):
            return regions

    chip = GPUTarget("cuda", int(capability), 32)
    needs = []
    launch = JITFunction.run
    driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: chip)
    )

    def compile_only(kernel, *arguments, **options):
        needs.append((kernel.fn.__name__, launch(kernel, *arguments, **options | {"warmup": True}).metadata.shared))

    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.multiple(startup, Gpu=Absent, check_device=mock.DEFAULT, check_rounds=mock.DEFAULT),
        mock.patch.object(device, "Gpu", Absent),
    ):
        flags = {"speculative_adaptive": False, "max_running_requests": 1}
        ops = start(target, device="cuda", chunked_prefill_size=16, **flags).runner.target.model.backend
        assert isinstance(ops, CudaBackend)
        launch_attentions(ops)
        launch_other_kernels(ops)
        kernels = sorted(set(needs))
        candidates = {}
        x = torch.empty(512, INPUTS, dtype=torch.bfloat16)
        for rows, group in tiles.CANDIDATES.items():
            candidates[rows] = []
            for tile in group:
                matrix = Matrix(x, INPUTS, gated=rows == 64)
                products.multiply(x, matrix, None, tile.within(int(shared_memory)))
                candidates[rows].append(needs[-1][1])
    print(json.dumps({"kernels": kernels, "tiles": candidates}))


if __name__ == "__main__":
    main(*sys.argv[1:])
