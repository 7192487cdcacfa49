"""Time the CPU kernels alone, on random weights of real models' shapes: python benchmarks/kernels.py --help."""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import ml_dtypes
import numpy as np

from tercel.backends.base import KV_BYTES, AttentionSpec, Draw, WeightFormat
from tercel.backends.cpu import CpuBackend
from tercel.backends.recurrent import DeltaNetSpec, Replay, StateSpec, StateWalk
from tercel.bench.machine import ReadRate
from tercel.core.step import Span, Step

VOCABULARY = 49152
ROTATED = 64  # of a head's dimensions
PAGE_SIZE = 16
rng = np.random.default_rng(0)


@dataclass(frozen=True)
class Model:
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int = 64

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim


MODELS = {"135M": Model(30, 576, 1536, 9, 3), "1.7B": Model(24, 2048, 8192, 32, 32)}  # SmolLM2
# Qwen3.5-2B
HYBRID_ATTENTION = Model(6, 2048, 6144, 8, 2, head_dim=256)
HYBRID_STATE = StateSpec(16, 16, 128, 128, 4)
HYBRID_STATE_LAYERS = 18


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def best_seconds(call: Callable[[], object], budget: float = 0.3) -> float:
    """Return the time of the quickest of at least three runs."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def time_products(backend: CpuBackend, model: Model, fmt: WeightFormat, row_counts: list[int]) -> None:
    """Time the four products of every layer, each with weights of its own. The output head is left out."""
    hidden = model.hidden
    mlp = model.mlp
    shapes = [(model.qkv_width, hidden), (hidden, hidden), (2 * mlp, hidden), (hidden, mlp)]
    qkv, output, gate_up, down = ((0.02 * normal(*shape)).astype(ml_dtypes.bfloat16) for shape in shapes)
    start = time.perf_counter()
    parts = [[qkv], [output], [gate_up[:mlp], gate_up[mlp:]], [down]]
    layers = [[backend.make_matrix(p, fmt, gated=len(p) == 2) for p in parts] for _ in range(model.layers)]
    packing = time.perf_counter() - start
    norm = backend.make_norm(np.ones(hidden, np.float32), 1e-5)

    def run(x: object) -> None:
        for qkv, output, gate_up, down in layers:
            backend.linear(x, qkv, norm)
            y = backend.linear(x, output, None, x)
            backend.linear(backend.linear(y, gate_up, norm), down, None, y)

    seconds = [best_seconds(partial(run, backend.from_numpy(normal(rows, hidden)))) for rows in row_counts]
    size = model.layers * sum(backend.matrix_bytes(*shape, fmt) for shape in shapes)
    work = model.layers * sum(outputs * inputs for outputs, inputs in shapes) * row_counts[-1]
    print(f"  {fmt:5}", *(f"{1e3 * s:7.2f}" for s in seconds), end=" | ")
    print(f"first {size / seconds[0] / 1e9:.1f} GB/s, last {work / seconds[-1] / 1e9:.0f} GMAC/s", end=", ")
    print(f"packed in {packing:.2f} s")


def time_attention(backend: CpuBackend, model: Model) -> None:
    pages = list(range(4096 // PAGE_SIZE))
    store = backend.make_kv_store(model.layers, model.kv_heads, model.head_dim, len(pages), PAGE_SIZE)
    frequencies = np.geomspace(1, 1e-5, ROTATED // 2, dtype=np.float32)
    shape = model.heads, model.kv_heads, model.head_dim
    specs = [AttentionSpec(layer, *shape, frequencies) for layer in range(model.layers)]
    layers = [backend.make_attention(spec) for spec in specs]

    def step(start: int, run: int, nodes: int) -> Callable[[], None]:
        span = Span([pages], 4096, start, run, [0] * (run + nodes), [node // 2 - 1 for node in range(nodes)])
        qkv = backend.from_numpy(normal(run + nodes, model.qkv_width))

        def attend() -> None:
            batch = backend.prepare(Step([span], []), store)
            for layer in layers:
                backend.attend(qkv, layer, batch)

        return attend

    # A window of one fills the store without the cost of a long prefill.
    batch = backend.prepare(Step([Span([pages], 4096, 0, 4096, [0] * 4096)], []), store)
    qkv = backend.from_numpy(normal(4096, model.qkv_width))
    for spec in specs:
        backend.attend(qkv, backend.make_attention(replace(spec, window=1)), batch)

    token_bytes = model.layers * model.kv_heads * model.head_dim * 2 * KV_BYTES
    for context in (400, 4000):
        seconds = [best_seconds(step(context, 1, nodes)) for nodes in (0, 7, 31)]
        print(f"  attention at {context}, 1 / 8 / 32 rows:", " / ".join(f"{1e3 * s:.2f}" for s in seconds), end=" ms")
        print(f" | first {context * token_bytes / seconds[0] / 1e9:.1f} GB/s")
    print(f"  attention in a prefill of 512: {1e3 * best_seconds(step(0, 512, 0)):.1f} ms")


def time_delta_net(backend: CpuBackend, spec: StateSpec, layer_count: int) -> None:
    """Time a step's state work. Requests take turns, so that a pass and a replay both read their state from memory."""
    slots = 8
    store = backend.make_state_store(layer_count, spec, slots)
    heads = spec.value_heads
    weights = normal(spec.channels, spec.taps) / 2, normal(heads) - 2, normal(heads), normal(spec.value_dim)
    layers = [backend.make_delta_net(DeltaNetSpec(layer, spec, *weights, 1e-6)) for layer in range(layer_count)]

    def milliseconds(run: int, nodes: int = 0, path: Sequence[int] = ()) -> float:
        parents = [node // 2 - 1 for node in range(nodes)]
        qkvz = backend.from_numpy(normal(run + nodes, spec.channels + heads * spec.value_dim))
        ba = backend.from_numpy(normal(run + nodes, 2 * heads))
        turns = count()

        def step() -> None:
            turn = next(turns)
            live = turn % slots
            batch = backend.prepare_walks([StateWalk(live, live, run, (), parents, nodes)], store)
            for layer in layers:
                backend.delta_net(qkvz, ba, layer, batch)
            if turn >= 3:
                backend.replay(store, [Replay((turn - 3) % slots, path)])

        for _ in range(slots if run == 1 else 0):
            step()
        return 1e3 * best_seconds(step)

    times = [milliseconds(1), milliseconds(1, 7), milliseconds(1, 31)]
    print("  delta net, 1 / 8 / 32 rows:", " / ".join(f"{ms:.2f}" for ms in times), end=" ms")
    print(f" | 8 rows and a replay of 3: {milliseconds(1, 7, [0, 2, 6]):.2f} ms")
    print(f"  delta net in a prefill of 512: {milliseconds(512):.1f} ms")


def time_sampling(backend: CpuBackend) -> None:
    logits = 3 * normal(1, VOCABULARY)

    def sample(temperature: float, top_k: int, top_p: float, key: int) -> object:
        return backend.sample(logits, [Draw(0, temperature, top_k, top_p, 0.0, key)])

    cases: dict[str, Callable[[int], object]] = {
        "greedy": partial(sample, 0.0, -1, 1.0),
        "temperature": partial(sample, 0.8, -1, 1.0),
        "top-p": partial(sample, 0.8, -1, 0.9),
        "top-k and top-p": partial(sample, 0.8, 20, 0.9),
        "5 logprobs": lambda key: backend.top_logprobs(logits[0], 1.0, 5),
        "8 greedy drafts": lambda key: backend.rank_drafts(logits, 8, [0.0], [key], 1.0),
        "8 noisy drafts": lambda key: backend.rank_drafts(logits, 8, [0.8], [key], 1.0),
    }
    for name, call in cases.items():
        seconds = best_seconds(lambda call=call: [call(key) for key in range(100)], budget=0.05) / 100
        print(f"{name}: {1e6 * seconds:.0f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--formats", nargs="*", default=["bf16", "int8", "int4"])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 4, 8, 12, 16, 24, 32, 64, 512])
    parser.add_argument("--skip", nargs="*", choices=["read", "attention", "hybrid", "sampling"], default=[])
    args = parser.parse_args()

    backend = CpuBackend(args.threads)
    print(f"{backend.instruction_set}, {backend.threads} threads")
    if "read" not in args.skip:
        read_rate = ReadRate(backend)
        for _ in range(5):
            read_rate.sample()
        print(f"memory read rate: {read_rate.median() / 1e9:.1f} GB/s")
    for name in args.models:
        print(f"{name:7}", *(f"{rows:7}" for rows in args.rows), "rows: ms for the products of all layers")
        for fmt in args.formats:
            time_products(backend, MODELS[name], fmt, args.rows)
        if "attention" not in args.skip:
            time_attention(backend, MODELS[name])
    if "hybrid" not in args.skip:
        print("Qwen3.5-2B")
        time_delta_net(backend, HYBRID_STATE, HYBRID_STATE_LAYERS)
        time_attention(backend, HYBRID_ATTENTION)
    if "sampling" not in args.skip:
        time_sampling(backend)


if __name__ == "__main__":
    main()
