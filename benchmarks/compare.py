"""Compare Tercel with llama.cpp and ik_llama.cpp over HTTP. README.md in this folder gives the method."""

import argparse
import sys
import time
from dataclasses import asdict
from datetime import date
from pathlib import Path

from comparison.chart import draw_chart
from comparison.peers import IK, LLAMA, SETTINGS, Setting
from comparison.results import TOLERATED_LOAD, Results
from comparison.rows import ROWS
from comparison.servers import foreign_cpu_seconds, run_benchmark
from comparison.setup import GGUF_TYPES, SMOLLM2, Setup
from comparison.trial import Trial

from tercel.backends.cpu import CpuBackend
from tercel.bench.machine import ReadRate
from tercel.core.errors import TercelError
from tercel.text.prompt_file import read_prompts

ALL_ROWS = {f"{row}/{fmt}": (run, fmt) for row, (run, formats) in ROWS.items() for fmt in formats}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("llama_bin", type=Path, help="the folder with llama.cpp's llama-server")
    add("gguf_folder", type=Path, help="the folder with files such as SmolLM2-1.7B-Instruct-Q8_0.gguf")
    add("prompts", type=Path, help="a prompt file, as for `tercel bench`")
    add("--ik", type=Path, help="the folder with ik_llama.cpp's llama-server")
    add("--only", nargs="*", default=list(ROWS), choices=[*ROWS, *GGUF_TYPES, *ALL_ROWS], metavar="ROW",
        help="rows, formats, or both as in single/int8; with none, only print and draw the saved results")  # fmt: skip
    add("--out", type=Path, default=Path(__file__).parent / "results/comparison.json", help="merged into, row by row")
    add("--chart", type=Path, help="where to draw the SVG chart, if not beside --out")
    add("--model", default=SMOLLM2.format("1.7B"), help="the target")
    add("--draft", default=SMOLLM2.format("135M"), help="its draft")
    add("--threads", type=int, help="for every side, if not every core")
    add("--per-category", type=int, default=1, help="prompts from each category")
    add("--max-tokens", type=int, default=48, help="the most output tokens of a request")
    add("--repeats", type=int, default=3, help="for prefill, experts, any-drafter and launch")
    add("--peer-setting", nargs=2, action="append", default=[], metavar=("PEER", "FLAGS"),
        help=f"add a setting of {LLAMA} or {IK}. DRAFT is the draft's file")  # fmt: skip
    arguments = parser.parse_args()
    if any(peer not in (LLAMA, IK) for peer, _ in arguments.peer_setting):
        parser.error(f"--peer-setting starts with {LLAMA} or {IK}")
    return arguments


def measure(arguments: argparse.Namespace, results: Results, names: list[str]) -> None:
    """Measure the rows with these names, and save each row as it ends."""
    setup = Setup(arguments.llama_bin, arguments.gguf_folder, CpuBackend(arguments.threads), arguments.ik)
    options = {key: getattr(arguments, key) for key in ("model", "draft", "per_category", "max_tokens", "repeats")}
    settings = [*(Setting(peer, flags) for peer, flags in arguments.peer_setting), *SETTINGS]
    conditions = setup.describe() | options | {"prompts": arguments.prompts.name, "date": date.today().isoformat()}
    results.check_mergeable(conditions)
    prompts = read_prompts(arguments.prompts)
    for name in names:
        started = time.monotonic()
        run, fmt = ALL_ROWS[name]
        trial = Trial(setup, fmt, prompts=prompts, settings=settings, read_rate=ReadRate(setup.backend), **options)
        trial.read_rate.sample()
        foreign = foreign_cpu_seconds()
        figures = run(trial)
        other_load = max(0.0, foreign_cpu_seconds() - foreign) / (time.monotonic() - started)
        if other_load > TOLERATED_LOAD:
            print(f"{name}: other programs used {other_load:.0%} of a core; run this row again", file=sys.stderr)
        row = {
            "conditions": conditions | {"read_rate": trial.read_rate.median(), "other_load": other_load},
            "figures": list(map(asdict, figures)),
            "measurements": trial.measurements,
        }
        results.save(name, row)
        ratios = ", ".join(f"{figure.ratio:.2f}x" for figure in figures)
        print(f"{name}: {ratios} ({time.monotonic() - started:.0f} s)", file=sys.stderr)


def main() -> None:
    arguments = parse_arguments()
    results = Results(arguments.out)
    names = [name for name in ALL_ROWS if {name, *name.split("/")} & set(arguments.only)]
    if names:
        measure(arguments, results, names)
    if not results.rows:
        raise TercelError(f"{arguments.out} has no results yet")
    print(*results.markdown(ALL_ROWS), sep="\n")
    if chart := draw_chart(results):
        (arguments.chart or arguments.out.with_suffix(".svg")).write_text(chart)


if __name__ == "__main__":
    run_benchmark(main)
