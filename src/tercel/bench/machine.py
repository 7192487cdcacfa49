"""Measures what a pass costs on this machine by its number of rows, and says what that means for speculation."""

import platform
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tercel.backends.base import WeightFormat
from tercel.backends.cpu import CpuBackend
from tercel.bench.report import align

ROW_COUNTS = (1, 2, 4, 8, 12, 16, 24, 32, 64)
_FORMATS: tuple[WeightFormat, ...] = ("bf16", "int8", "int4")
_SHAPE = (8192, 2048)
_SWEEP_BYTES = 512 << 20  # more than a CPU's caches hold, as a model's weights are
_SWEEPS = 3
_NEARLY_FREE = 1.25  # times the cost of one row
_BILLION = 1e9


@dataclass(slots=True)
class Machine:
    cpu: str
    instruction_set: str
    threads: int
    read_rate: float  # bytes a second
    bytes_per_weight: dict[str, float]
    seconds: dict[str, dict[int, float]]  # by format and rows: a pass over a billion weights


class ReadRate:
    """The rate at which a backend's threads read memory, from samples that are taken between other work."""

    def __init__(self, backend: CpuBackend) -> None:
        self._backend = backend
        self._samples: list[list[float]] = []

    def sample(self) -> None:
        self._samples.append(self._backend.read_rates())

    def median(self) -> float:
        """The median rate, in bytes a second, of the fastest access pattern."""
        return float(np.median(self._samples, axis=0).max())


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def measure_machine(threads: int | None = None) -> Machine:
    """Time the weight products, which are most of a pass, on random weights."""
    backend = CpuBackend(threads)
    random = np.random.default_rng(0)
    read_rate = ReadRate(backend)
    bytes_per_weight: dict[str, float] = {}
    seconds: dict[str, dict[int, float]] = {}
    weights = random.standard_normal(_SHAPE, np.float32)
    inputs = {rows: backend.from_numpy(weights[:rows]) for rows in ROW_COUNTS}
    for fmt in _FORMATS:
        packed = backend.packed_bytes(backend.make_matrix([weights], fmt))
        copies = [backend.matrix_from_packed(packed, *_SHAPE, fmt) for _ in range(_SWEEP_BYTES // len(packed))]
        times = {rows: list[float]() for rows in ROW_COUNTS}
        for rows in ROW_COUNTS * _SWEEPS:
            if rows == 1:
                read_rate.sample()
            started = time.perf_counter()
            for matrix in copies:
                backend.linear(inputs[rows], matrix)
            times[rows].append(time.perf_counter() - started)
        bytes_per_weight[fmt] = len(packed) / weights.size
        billions = len(copies) * weights.size / _BILLION
        seconds[fmt] = {rows: statistics.median(times[rows]) / billions for rows in ROW_COUNTS}
    return Machine(cpu_name(), backend.instruction_set, backend.threads, read_rate.median(), bytes_per_weight, seconds)


def describe_machine(machine: Machine) -> Iterator[str]:
    """Yield the report's lines for a terminal."""
    curves = machine.seconds
    yield f"{machine.cpu}, {machine.threads} threads, {machine.instruction_set} kernels"
    yield f"Memory read rate: {machine.read_rate / 1e9:.1f} GB/s"
    yield "\nMilliseconds for a pass over a billion weights, without attention:"
    costs = [(fmt, *(f"{seconds * 1e3:.0f}" for seconds in curve.values())) for fmt, curve in curves.items()]
    yield from align([("rows", *map(str, ROW_COUNTS)), *costs])
    yield "\nWhat that means for a model of a billion weights (divide the speeds by a model's billions):"
    implied = [("", "plain tokens/s", "of the read rate", "nearly free rows", "tokens/s at 64 rows")]
    for fmt, curve in curves.items():
        share = machine.bytes_per_weight[fmt] * _BILLION / curve[1] / machine.read_rate
        free = max(rows for rows, seconds in curve.items() if seconds <= _NEARLY_FREE * curve[1])
        implied.append((fmt, f"{1 / curve[1]:.1f}", f"{share:.0%}", str(free), f"{64 / curve[64]:.0f}"))
    yield from align(implied)
    yield f"\nNearly free rows cost at most {_NEARLY_FREE}x as much as one. Drafts use those that requests leave over."
