"""How close a mixture of experts decodes to the memory read rate, and how well start-up predicts its passes."""

import argparse
import statistics
import time

from tercel.backends.base import WeightFormat
from tercel.backends.cpu import CpuBackend
from tercel.bench.machine import ReadRate
from tercel.core.config import EngineConfig
from tercel.core.request import Request, SamplingParams
from tercel.core.step import Span, Step
from tercel.drafting.costs import measure_costs
from tercel.engine.build import build_engine
from tercel.engine.loop import EngineLoop
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import read_config
from tercel.loader.hub import find_model
from tercel.loader.matrix_formats import packed_size

PROMPT = "Explain how a hawk finds its prey, in detail.\n\n"
ROUNDS = 3
TOKENS = 64
PAGE_SIZE = 16


def decode(loop: EngineLoop) -> tuple[float, list[int]]:
    """Decode one request. Returns the tokens a second after the first token, and the tokens."""
    sampling = SamplingParams(temperature=0.0, max_new_tokens=TOKENS + 1, ignore_eos=True)
    loop.add(Request("decode", loop.tokenizer.encode(PROMPT), sampling))
    tokens = [token for delta in loop.step() for token in delta.token_ids]
    started = time.perf_counter()
    while loop.busy:
        tokens += [token for delta in loop.step() for token in delta.token_ids]
    return TOKENS / (time.perf_counter() - started), tokens


def measure(name: str, fmt: WeightFormat) -> None:
    folder = find_model(name, None, None, progress=False)
    backend = CpuBackend()
    weight_bytes = packed_size(Checkpoint(folder), backend, fmt)
    config = read_config(folder)
    # A row reads only one line of an embedding that is not also the LM head.
    unread = 0 if config.tied_embeddings else backend.matrix_bytes(config.vocab_size, config.hidden_size, fmt)
    active_bytes = (weight_bytes - unread) * config.active_share
    quantization = None if fmt == "bf16" else fmt
    loop = build_engine(
        EngineConfig(
            name, dtype="bfloat16", quantization=quantization, speculative_algorithm="NONE", max_total_tokens=4096
        )
    )
    speeds = []
    read_rate = ReadRate(backend)
    for _ in range(ROUNDS):
        speed, tokens = decode(loop)
        speeds.append(speed)
        read_rate.sample()
    speed = statistics.median(speeds)
    rate = read_rate.median()
    print(
        f"{fmt}: {speed:.1f} tokens/s over {active_bytes / 1e6:.0f} MB of active weights is "
        f"{speed * active_bytes / rate:.0%} of the read rate, {rate / 1e9:.1f} GB/s"
    )

    target = loop.runner.target
    model = target.model
    started = time.perf_counter()
    costs = measure_costs(target, weight_bytes, time.perf_counter)
    print(f"  ms for a pass over the model's own text, and as predicted in {time.perf_counter() - started:.2f} s:")
    for rows in (1, 2, 4, 8, 16, 32, 64):
        page_tables = [range(TOKENS // PAGE_SIZE)] * len(target.store.groups)
        step = Step([Span(page_tables, rows, 0, rows, tokens[:rows])], range(rows))
        times = []
        for _ in range(ROUNDS):
            started = time.perf_counter()
            model.logits(target.forward(step).hidden)
            times.append(time.perf_counter() - started)
        print(f"  {rows:4} rows {min(times) * 1e3:7.1f} {costs.seconds(rows) * 1e3:7.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--formats", nargs="+", choices=["bf16", "int8", "int4"], default=["bf16", "int8", "int4"])
    options = parser.parse_args()
    for chosen in options.formats:
        measure(options.model, chosen)
