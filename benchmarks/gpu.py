"""What steps cost on a GPU, for random weights of Llama-3.1-8B's shape: python -m benchmarks.gpu

A random head's drafts mean nothing, so this reports no acceptance, and no tokens per second with speculation.
"""

import gc
import json
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tercel.backends.base import AttentionSpec
from tercel.backends.coded import Coding
from tercel.backends.cuda.backend import CudaBackend
from tercel.backends.cuda.device import Gpu
from tercel.backends.recurrent import DeltaNetSpec, StateSpec, StateWalk
from tercel.core.config import EngineConfig
from tercel.core.request import Request, SamplingParams
from tercel.core.step import Span, Step
from tercel.engine.build import build_engine
from tests.support.codes import coded
from tests.support.heads import write_head
from tests.support.tiny import write_tokenizer

ROUND = {"speculative_num_steps": 5, "speculative_eagle_topk": 4, "speculative_num_draft_tokens": 16}
PAGE_SIZE = 16
AWQ = Coding(4, 64, "f16", "zero_points")


@dataclass(frozen=True)
class Sizes:
    layers: int = 32
    hidden: int = 4096
    mlp: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256
    draft_vocabulary: int = 32000
    prompt: int = 256
    steps: int = 200
    attending: int = 64  # requests
    context: int = 2000  # tokens of each attending request


def write_models(folder: Path, sizes: Sizes) -> tuple[Path, Path]:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": sizes.layers,
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.mlp,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "vocab_size": sizes.vocabulary,
        "max_position_embeddings": 8192,
    }
    target = write_tokenizer(folder / "target", 26)
    (target / "config.json").write_text(json.dumps(config))
    return target, write_head(folder / "head", target, draft_vocab_size=sizes.draft_vocabulary)


def time_steps(target: Path, sizes: Sizes, **flags: object) -> tuple[float, float]:
    """Time one request. Return the seconds of a step, and the share of that time in which the device is idle."""
    common = {"device": "cuda", "load_format": "dummy", "max_running_requests": 1, "max_total_tokens": 8192}
    loop = build_engine(EngineConfig(str(target), **common, **flags))
    prompt = [token % sizes.vocabulary for token in range(sizes.prompt)]
    loop.add(Request("timed", prompt, SamplingParams(None, temperature=0, ignore_eos=True)))
    for _ in range(2 + sizes.steps // 10):
        loop.step()
    busy = loop.runner.decode_times.spent_seconds
    started = time.perf_counter()
    for _ in range(sizes.steps):
        loop.step()
    seconds = time.perf_counter() - started
    assert loop.load().running == 1
    return seconds / sizes.steps, 1 - (loop.runner.decode_times.spent_seconds - busy) / seconds


def time_attention(device: Gpu, sizes: Sizes) -> tuple[float, float]:
    """Return the bytes per second of one layer's attention, and of the faster of a sum and a copy of the same KV."""
    ops = CudaBackend(device)
    dim = sizes.hidden // sizes.heads
    pages_each = sizes.context // PAGE_SIZE + 1
    store = ops.make_kv_store(1, sizes.kv_heads, dim, sizes.attending * pages_each, PAGE_SIZE)
    kv = store.slots.normal_()
    frequencies = np.geomspace(1, 1e-5, dim // 2, dtype=np.float32)
    layer = ops.make_attention(AttentionSpec(0, sizes.heads, sizes.kv_heads, dim, frequencies))
    tables = np.random.default_rng(0).permutation(sizes.attending * pages_each).reshape(-1, pages_each).tolist()
    leased = pages_each * PAGE_SIZE
    batch = ops.prepare(Step([Span([pages], leased, sizes.context, 1, [0]) for pages in tables], ()), store)
    qkv = torch.randn(sizes.attending, (sizes.heads + 2 * sizes.kv_heads) * dim, device=device.place)
    graphs = device.capture([lambda: ops.attend(qkv, layer, batch), kv.sum, kv.clone])
    attending, summing, copying = map(device.cold_seconds, graphs)
    return kv.nbytes * sizes.context / leased / attending, kv.nbytes / min(summing, copying / 2)


def time_four_bits(device: Gpu, sizes: Sizes) -> float:
    """Return how many times as fast one row's product with an MLP's matrix is in 4 bits as in bf16."""
    ops = CudaBackend(device)
    codes = coded(AWQ, sizes.mlp, sizes.hidden)
    x = torch.randn(1, sizes.hidden, device=device.place)
    matrices = (ops.make_matrix([codes.widen()], "bf16"), ops.matrix_from_codes([codes]))
    floats, four_bits = map(device.cold_seconds, device.capture([partial(ops.linear, x, one) for one in matrices]))
    return floats / four_bits


def time_delta_net(device: Gpu, sizes: Sizes, rows: int) -> float:
    """Return the seconds of one delta-net layer over a run, without its projections."""
    ops = CudaBackend(device)
    dim = sizes.hidden // sizes.heads
    state = StateSpec(sizes.heads // 2, sizes.heads, dim, dim, taps=4)
    per_head = np.zeros(sizes.heads, np.float32)
    convolution = np.ones((state.channels, state.taps), np.float32)
    layer = ops.make_delta_net(DeltaNetSpec(0, state, convolution, per_head, per_head, np.ones(dim, np.float32), 1e-6))
    walks = ops.prepare_walks([StateWalk(0, 0, rows)], ops.make_state_store(1, state, slots=1))
    qkvz = torch.randn(rows, state.channels + sizes.hidden, device=device.place)
    ba = torch.randn(rows, 2 * sizes.heads, device=device.place)
    (graph,) = device.capture([lambda: ops.delta_net(qkvz, ba, layer, walks)])
    return device.cold_seconds(graph)


def measure(device: Gpu, sizes: Sizes) -> Iterator[tuple[str, str, str]]:
    """Yield each line of the table: its work, its result and its target."""
    rate, read_rate = time_attention(device, sizes)
    work = f"Attention, {sizes.attending} requests of {sizes.context:,} tokens"
    yield work, f"{rate / read_rate:.0%} of {read_rate / 1e9:.0f} GB/s", "75%"
    yield "One row's product in 4 bits", f"{time_four_bits(device, sizes):.2f}x as fast as in bf16", ""
    for rows in (1, sizes.prompt):
        yield f"A delta-net layer, a run of {rows}", f"{1e6 * time_delta_net(device, sizes, rows):.0f} µs", ""
    with tempfile.TemporaryDirectory() as folder:
        target, head = write_models(Path(folder), sizes)
        eagle = {"speculative_draft_model_path": str(head), "speculative_adaptive": False, **ROUND}
        for mode in ("same-answer", "fastest"):
            plain, idle = time_steps(target, sizes, cuda_matmul=mode, speculative_algorithm="NONE")
            yield f"Plain decoding, {mode}", f"{1 / plain:.1f} tokens/s", "160"
            yield f"Device idle, plain, {mode}", f"{idle:.1%}", "under 5%"
            gc.collect()
            whole, idle = time_steps(target, sizes, cuda_matmul=mode, **eagle)
            yield f"An EAGLE-3 round, {mode}", f"{whole / plain:.2f}x a plain step", "at most 1.35x"
            yield f"Device idle, EAGLE-3, {mode}", f"{idle:.1%}", "under 5%"
            gc.collect()


if __name__ == "__main__":
    gpu = Gpu()
    print(f"{torch.cuda.get_device_name()}, {gpu.name}, torch {torch.__version__}\n")
    print("| Work | Measured | Target on an H100 |\n|---|---|---|")
    for cells in measure(gpu, Sizes()):
        print(f"| {' | '.join(cells)} |", flush=True)
