"""Compiles the kernels for a GPU that is not there, as the engine launches them, and prints what they need.

Usage: python -m tests.cuda.compile_kernels CAPABILITY TARGET HEAD. Triton must not be in its interpreter's mode.
"""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from tercel.backends.cuda import device, products
from tercel.runner.graph import startup
from tests.support.interpreter import Interpreter
from tests.support.running import start


class Absent(Interpreter):
    def capture(self, regions):
        return regions


def main(capability, target, head):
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
        mock.patch.object(startup, "Gpu", Absent),
        mock.patch.object(device, "Gpu", Absent),
    ):
        flags = {"speculative_draft_model_path": head, "speculative_adaptive": False, "max_running_requests": 1}
        start(target, device="cuda", chunked_prefill_size=16, **flags)
        kernels = sorted(set(needs))
        tiles = []
        x = torch.empty(512, 4096, dtype=torch.bfloat16)
        weight = torch.empty(256, 4096, dtype=torch.bfloat16)
        for index, tile in enumerate(sorted({tile for group in products.CANDIDATES.values() for tile in group})):
            products.multiply(x, products.Matrix(weight, gated=index % 2 == 0), None, tile)
            tiles.append((tile.shared_memory, needs[-1][1]))
    print(json.dumps({"kernels": kernels, "tiles": tiles}))


if __name__ == "__main__":
    main(*sys.argv[1:])
