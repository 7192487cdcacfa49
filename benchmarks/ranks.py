"""What two ranks cost and save: the agreement of a step, decoding speed, and each rank's memory.

Usage: python benchmarks/ranks.py [MODEL]
"""

import contextlib
import statistics
import subprocess
import sys
import time

import psutil

from tercel.core.config import EngineConfig
from tercel.core.messages import Command
from tercel.core.request import Request, SamplingParams
from tercel.engine.build import build_engine

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 64


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def decode_speed(loop, requests):
    for index in range(requests):
        prompt = loop.tokenizer.encode(f"Write a story about the number {index}.")
        loop.add(Request(str(index), prompt, SamplingParams(TOKENS + 1, temperature=0, ignore_eos=True)))
    loop.step()
    speed = requests * TOKENS / seconds(lambda: [loop.step() for _ in range(TOKENS)])
    assert not loop.busy
    return speed


def measure(model, ranks):
    config = EngineConfig(model, attn_dp_size=ranks, speculative_algorithm="NONE", max_total_tokens=2048)
    with contextlib.closing(build_engine(config)) as loop:
        speeds = ", ".join(f"{decode_speed(loop, count):.0f} tokens/s at {count}" for count in (1, 8))
        processes = [psutil.Process(), *psutil.Process().children()]
        memory = " and ".join(f"{process.memory_info().rss / 1e9:.2f} GB" for process in processes)
        print(f"{ranks} rank(s): {speeds}; resident {memory}")
        if ranks > 1:
            turns = [seconds(lambda: loop._turn(Command(), step=True)) for _ in range(500)]
            print(f"a command, one agreement and reports, with no pass: {1e6 * statistics.median(turns):.0f} us")


if __name__ == "__main__":
    model, *rest = sys.argv[1:] or [GRANITE]
    if rest:
        measure(model, int(rest[0]))
    else:  # a fresh process for each, so that its memory is its own
        for ranks in ("1", "2"):
            subprocess.run([sys.executable, __file__, model, ranks], check=True)
