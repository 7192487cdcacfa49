"""What a hybrid's steps cost, on random weights in Qwen3.5-2B's layout. README.md in this folder gives the method."""

import argparse
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.comparison import hybrid_model
from benchmarks.comparison.conversion import convert, find_file
from benchmarks.comparison.hybrid_passes import Split, Text, TimedModel
from benchmarks.comparison.peers import IK, LLAMA, Setting
from benchmarks.comparison.plain import OURS, PREFILL_TOKENS, PlainSpeeds, random_tokens
from benchmarks.comparison.results import TOLERATED_LOAD
from benchmarks.comparison.servers import (
    all_running,
    check_quiet,
    foreign_cpu_seconds,
    run_benchmark,
    tercel_command,
)
from benchmarks.comparison.setup import Setup
from tercel.backends.cpu import CpuBackend
from tercel.bench.machine import cpu_name
from tercel.core.step import ROOT

# Neither peer saves states for its prompt cache, since that takes time and Tercel's cache is off too.
LLAMA_SETTINGS = ("--ctx-checkpoints 0 -fa on", "--ctx-checkpoints 0 -fa off")
IK_SETTINGS = ("--ctx-checkpoints 0 -rtr", "--ctx-checkpoints 0 -rtr -fa off", "--ctx-checkpoints 0")
TREE = (ROOT, ROOT, 0, 0, 1, 2, 5)  # with the root, 8 rows
ACCEPTED = (0, 2, 5)
PASSES = 8  # of each kind, for each repeat


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path, help="keeps the checkpoint and its GGUF files, 8 GB in all, between runs")
    add("--llama", type=Path, help="a folder with llama.cpp's sources and its llama-server; `peers` needs it")
    add("--ik", type=Path, help="a folder with ik_llama.cpp's llama-server")
    add("--only", nargs="+", choices=["peers", "passes"], default=["peers", "passes"], help="the tables to measure")
    add("--threads", type=int, help="for every side, if not every core")
    add("--repeats", type=int, default=5, help="turns for each side")
    add("--max-tokens", type=int, default=48, help="output tokens of a request that times decoding")
    add("--contexts", type=int, nargs=2, default=[400, 4000], help="tokens before the timed passes")
    add("--llama-settings", nargs="+", default=LLAMA_SETTINGS, metavar="FLAGS", help="the best one counts")
    add("--ik-settings", nargs="+", default=IK_SETTINGS, metavar="FLAGS", help="the best one counts")
    arguments = parser.parse_args()
    if "peers" in arguments.only and not arguments.llama:
        parser.error("the table `peers` needs --llama")
    if arguments.repeats < 1 or arguments.max_tokens < 2 or min(arguments.contexts) < 1:
        parser.error("--repeats and --contexts must be at least 1, and --max-tokens at least 2")
    return arguments


def server_commands(arguments: argparse.Namespace, model: Path, backend: CpuBackend) -> dict[str, list[str]]:
    gguf = arguments.folder / f"{model.name}-Q8_0.gguf"
    if not gguf.exists():
        convert(arguments.llama, model, gguf, "Q8_0")
    setup = Setup(find_file(arguments.llama, "llama-server").parent, arguments.folder, backend)
    context = 2 * PREFILL_TOKENS + arguments.max_tokens
    commands = {OURS: [*tercel_command(setup, str(model), "int8", None), "--max-total-tokens", str(context)]}
    for setting in (Setting(LLAMA, flags) for flags in arguments.llama_settings):
        commands[setting.name] = setting.command(setup.server(LLAMA), gguf, backend.threads, 1, context)
    if arguments.ik:
        ik_gguf = gguf.with_stem(f"{gguf.stem}-ik")
        if not ik_gguf.exists():
            convert(arguments.llama, model, ik_gguf, "Q8_0", for_ik=True)
        server = find_file(arguments.ik, "llama-server")
        for setting in (Setting(IK, flags) for flags in arguments.ik_settings):
            commands[setting.name] = setting.command(server, ik_gguf, backend.threads, 1, context)
    return commands


def measure_peers(arguments: argparse.Namespace, model: Path, backend: CpuBackend) -> Iterator[str]:
    with all_running(server_commands(arguments, model, backend)) as servers:
        speeds = PlainSpeeds(servers, hybrid_model.VOCABULARY, arguments.repeats, arguments.max_tokens)
        check_quiet(servers)
    return speeds.markdown("int8", "" if arguments.ik else "ik_llama.cpp was not measured")


def measure_passes(arguments: argparse.Namespace, model: Path, backend: CpuBackend) -> Iterator[str]:
    """Let plain decoding after each context, and a tree after the shorter one, take turns at each pass."""
    timed = TimedModel(model, backend)
    tokens = partial(random_tokens, vocab_size=hybrid_model.VOCABULARY)
    passes = PASSES * arguments.repeats
    shapes = {f"1 row after {size:,} tokens": (size, (), ()) for size in arguments.contexts}
    tree = f"{len(TREE) + 1} tree rows after {min(arguments.contexts):,} tokens"
    shapes[tree] = (min(arguments.contexts), TREE, ACCEPTED)
    room = passes * (len(TREE) + 1)
    texts = {name: Text(timed, tokens(size, size), room) for name, (size, _, _) in shapes.items()}
    splits: dict[str, list[Split]] = {name: [] for name in shapes}
    for turn in range(passes):
        for name, (_, parents, path) in shapes.items():
            splits[name].append(texts[name].step(tokens(1 + len(parents), turn), parents, path))
    yield "| Pass, int8, ms | Attention | Delta net | Replay | The rest | In all |\n|---|--:|--:|--:|--:|--:|"
    for name, own in splits.items():
        split = Split.median(own)
        yield f"| {name} | {' | '.join(f'{1e3 * seconds:.2f}' for seconds in (*split, sum(split)))} |"
    split = Split.median(splits[tree])
    share = (split.delta_net + split.commit) / sum(split)
    verdict = "met" if share < 0.1 else "**missed**"
    yield f"\nState work is {share:.1%} of the tree's pass. The target, under 10%, is {verdict}."


def main() -> None:
    arguments = parse_arguments()
    backend = CpuBackend(arguments.threads)
    model = arguments.folder / hybrid_model.NAME
    if not (model / "model.safetensors").exists():
        hybrid_model.write_checkpoint(model)
    print(f"Random weights only. {cpu_name()}, {backend.instruction_set}, {backend.threads} threads.")
    for table, measure in (("peers", measure_peers), ("passes", measure_passes)):
        if table not in arguments.only:
            continue
        started = time.monotonic()
        foreign = foreign_cpu_seconds()
        print("", *measure(arguments, model, backend), sep="\n", flush=True)
        other_load = (foreign_cpu_seconds() - foreign) / (time.monotonic() - started)
        if other_load > TOLERATED_LOAD:
            print(f"\n**Unreliable**: other programs used {other_load:.0%} of a core, so no verdict counts.")


if __name__ == "__main__":
    run_benchmark(main)
