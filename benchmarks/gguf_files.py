"""Tercel, llama.cpp and ik_llama.cpp on the same GGUF files. README.md in this folder gives the method."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks.comparison.conversion import find_file
from benchmarks.comparison.peers import IK, LLAMA, Setting
from benchmarks.comparison.plain import OURS, PREFILL_TOKENS, PlainSpeeds, random_tokens
from benchmarks.comparison.results import TOLERATED_LOAD, Figure
from benchmarks.comparison.servers import all_running, check_quiet, foreign_cpu_seconds, run_benchmark, running
from tercel.backends.cpu import CpuBackend
from tercel.bench.client import Endpoint, Query
from tercel.bench.load import run_load
from tercel.bench.machine import cpu_name
from tercel.core.errors import TercelError
from tercel.loader.config import read_config

LLAMA_SETTINGS = ("-fa on", "-fa off", "--load-mode none")
IK_SETTINGS = ("-rtr", "-rtr -fa off", "")
LAUNCHES = 3  # after the first


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("files", type=Path, nargs="+", help="GGUF files")
    add("--llama", type=Path, required=True, help="a folder with llama.cpp's llama-server")
    add("--ik", type=Path, required=True, help="a folder with ik_llama.cpp's llama-server")
    add("--threads", type=int, help="for every side, if not every core")
    add("--repeats", type=int, default=5, help="turns for each side")
    add("--max-tokens", type=int, default=48, help="output tokens of a request that times decoding")
    add("--llama-settings", nargs="+", default=LLAMA_SETTINGS, metavar="FLAGS", help="the best one counts")
    add("--ik-settings", nargs="+", default=IK_SETTINGS, metavar="FLAGS", help="the best one counts")
    arguments = parser.parse_args()
    if arguments.repeats < 1 or arguments.max_tokens < 2:
        parser.error("--repeats must be at least 1, and --max-tokens at least 2")
    return arguments


def tercel_command(file: Path, threads: int) -> list[str]:
    return [sys.executable, "-m", "tercel", "serve", str(file), "--threads", str(threads)]


def server_commands(arguments: argparse.Namespace, file: Path, threads: int) -> Mapping[str, list[str]]:
    context = 2 * PREFILL_TOKENS + arguments.max_tokens
    commands = {OURS: [*tercel_command(file, threads), "--speculative-algorithm", "NONE", "--disable-radix-cache"]}
    peers = ((LLAMA, arguments.llama, arguments.llama_settings), (IK, arguments.ik, arguments.ik_settings))
    for peer, folder, all_flags in peers:
        for setting in (Setting(peer, flags) for flags in all_flags):
            commands[setting.name] = setting.command(find_file(folder, "llama-server"), file, threads, 1, context)
    return commands


def launch(file: Path, threads: int) -> tuple[float, int]:
    """Start Tercel with lookup as its drafter. Returns the seconds to its first answer, and its peak memory by then."""
    started = time.perf_counter()
    with running([*tercel_command(file, threads), "--speculative-algorithm", "NGRAM"]) as server:
        query = Query("launch", {"prompt": random_tokens(1, 0, 1000), "max_tokens": 1})
        (timing,) = run_load([Endpoint(OURS, server.url)], [query])[OURS]
        if timing.error:
            raise TercelError(f"{file} did not answer: {timing.error}")
        return time.perf_counter() - started, server.peak_bytes()


def measure(arguments: argparse.Namespace, file: Path, threads: int) -> Iterator[str]:
    config = read_config(file)
    first_seconds, first_peak = launch(file, threads)
    os.sync()  # or writing the packed cache slows what follows
    seconds = statistics.median(launch(file, threads)[0] for _ in range(LAUNCHES))
    with all_running(server_commands(arguments, file, threads)) as servers:
        speeds = PlainSpeeds(servers, config.vocab_size, arguments.repeats, arguments.max_tokens)
        check_quiet(servers)
        peak = max(first_peak, servers[OURS].peak_bytes())
    yield from speeds.markdown(file.stem)
    allowed = 1.15 * file.stat().st_size + PREFILL_TOKENS * config.cache_layout.bytes_per_token + 300e6
    yield Figure(f"Peak memory, {file.stem}", "MB", peak / 1e6, allowed / 1e6, "the allowance", 1, True).markdown()
    note = f"the first start took {first_seconds:.1f} s"
    yield Figure(f"Launch to first answer, {file.stem}", "s", seconds, 5, "the limit", 1, True, note).markdown()


def main() -> None:
    arguments = parse_arguments()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each launch from a checkout compiles all of Tercel again
    backend = CpuBackend(arguments.threads)
    print(f"{cpu_name()}, {backend.instruction_set}, {backend.threads} threads.")
    for file in arguments.files:
        started = time.monotonic()
        foreign = foreign_cpu_seconds()
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch  # so that the first start is one
            print("", *measure(arguments, file, backend.threads), sep="\n", flush=True)
        other_load = (foreign_cpu_seconds() - foreign) / (time.monotonic() - started)
        if other_load > TOLERATED_LOAD:
            print(f"\n**Unreliable**: other programs used {other_load:.0%} of a core, so no verdict counts.")


if __name__ == "__main__":
    run_benchmark(main)
