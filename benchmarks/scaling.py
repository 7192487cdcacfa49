"""A model of a pass on many cores, from counted tasks, jobs and bytes. README.md in this folder gives the method."""

import argparse
import math
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from tercel.backends.cpu import CpuBackend
from tercel.bench.machine import cpu_name
from tercel.core.config import EngineConfig
from tercel.core.step import Step
from tercel.loader.placement import Placement
from tercel.models.executor import Executor
from tercel.runner.loading import load_models

OPERATIONS = ("prepare", "embed", "norm", "linear", "attend", "take", "concat", "split", "scale", "add", "geglu")
WORKS = {"1 row": (1, 400), "16 rows": (16, 400), "16 rows after 8,000": (16, 8000), "Prefill of 512": (512, 0)}


@dataclass(slots=True)
class Call:
    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    seconds: float  # on one thread


class RecordingBackend(CpuBackend):
    """Runs on one thread, and keeps each call so that a backend with more threads can repeat it."""

    def __init__(self) -> None:
        super().__init__(1)
        self.calls: list[Call] = []
        for name in OPERATIONS:
            setattr(self, name, partial(self._record, name, getattr(self, name)))

    def _record(self, name: str, operation: Any, *arguments: Any, **keywords: Any) -> Any:
        started = time.perf_counter()
        result = operation(*arguments, **keywords)
        self.calls.append(Call(name, arguments, keywords, time.perf_counter() - started))
        return result


@dataclass(slots=True)
class Pass:
    calls: list[Call]
    host_seconds: float
    kv_bytes: float  # that one layer reads


def record_pass(executor: Executor, backend: RecordingBackend, rows: int, context: int) -> Pass:
    """Run a pass twice, and keep the second run. A prefill needs the logits of its last row alone."""
    model = executor.model
    step = Step([executor.store.probe_span(context, [0] * rows)], range(rows) if context else [rows - 1])
    for _ in range(2):
        backend.calls = []
        started = time.perf_counter()
        model.logits(executor.forward(step).hidden)
        seconds = time.perf_counter() - started
    layers = sum(call.name == "attend" for call in backend.calls)
    kv_bytes = (context + rows) * model.cache_layout.bytes_per_token / layers
    return Pass(backend.calls, seconds - sum(call.seconds for call in backend.calls), kv_bytes)


def modelled(arguments: argparse.Namespace, recorded: Pass, backend: CpuBackend) -> str:
    """The milliseconds of the pass on so many cores, and the share of them that handing out jobs and Python take."""
    threads = backend.threads
    working = 0.0
    overhead = recorded.host_seconds
    for call in recorded.calls:
        jobs = backend.count_tasks(partial(getattr(backend, call.name), *call.arguments, **call.keywords))
        tasks = max(jobs, default=1)
        size = {"attend": recorded.kv_bytes}.get(call.name, 0)
        if call.name == "linear":
            size = backend.packed_bytes(call.arguments[1]).size
        reading = size / (threads * arguments.gb_per_core * 1e9)
        working += max(call.seconds * math.ceil(tasks / threads) / tasks, reading)
        overhead += sum(arguments.job_us + arguments.thread_us * min(count, threads) for count in jobs) / 1e6
    return f"{1e3 * (working + overhead):.1f} ({overhead / (working + overhead):.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a dense model")
    add("--threads", type=int, nargs="+", default=[16, 32, 64, 96, 192], help="the machines to model")
    add("--gb-per-core", type=float, default=4.0, help="the assumed read rate of memory, in GB/s")
    add("--job-us", type=float, default=2.0, help="the assumed microseconds to start and end a job")
    add("--thread-us", type=float, default=0.1, help="the same for each thread that takes part")
    arguments = parser.parse_args()
    backend = RecordingBackend()
    config = EngineConfig(arguments.model, quantization="int8", speculative_algorithm="NONE", max_total_tokens=16)
    model = load_models(config, Placement(backend), False).target.model
    executor = Executor.alone(model, pages=1, page_size=16)
    passes = [record_pass(executor, backend, *work) for work in WORKS.values()]
    print(f"A model, not a measurement. Each core computes as one of this {cpu_name()} ({backend.instruction_set}).")
    print("\n| Cores |", " | ".join(WORKS), "|\n|--:|" + "--:|" * len(WORKS))
    for threads in arguments.threads:
        large = CpuBackend(threads)
        print(f"| {threads} |", " | ".join(modelled(arguments, recorded, large) for recorded in passes), "|")


if __name__ == "__main__":
    main()
