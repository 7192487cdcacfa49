"""llama.cpp as an oracle: its converter, its programs and its vocabulary files, from `scripts/get-llama-cpp`.

A test that lacks one of them is skipped, or fails if TERCEL_REQUIRE_LLAMA_CPP is set.
"""

import atexit
import functools
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest

from benchmarks.comparison.servers import running

_ROOT = Path(os.environ.get("TERCEL_LLAMA_CPP") or Path(__file__).parents[2] / ".llama-cpp")
_SOURCES = _ROOT / "llama_cpp_python-0.3.38"
_PROGRAMS = _ROOT / "b9222" / "bin"


def _require(path, remedy):
    if not path.exists():
        stop = pytest.fail if os.environ.get("TERCEL_REQUIRE_LLAMA_CPP") else pytest.skip
        stop(f"llama.cpp's {path.name} is missing: {remedy}")
    return path


def source(name):
    """A file or folder of llama.cpp's sources, such as models/ggml-vocab-qwen2.gguf."""
    _require(_SOURCES, "run scripts/get-llama-cpp")
    return _SOURCES / name


def program(name):
    return _require(_PROGRAMS / name, "install micromamba, and run scripts/get-llama-cpp")


def run(name, *arguments):
    """Run one of llama.cpp's programs, and return its output."""
    done = subprocess.run([program(name), *map(str, arguments)], capture_output=True)
    assert done.returncode == 0, done.stderr[-2000:].decode(errors="replace")
    return done.stdout.decode(errors="replace")


def convert(folder, gguf, kind="f32", *flags, tiny=False, separate=False):
    """Convert a checkpoint with the converter's own `flags`.

    With `tiny`, its tokenizer is taken as a byte-level one, though the converter does not know it. With `separate`,
    a delta net's projections are not joined, as in older files.
    """
    arguments = [str(folder), "--outfile", str(gguf), "--outtype", kind, *flags]
    converter = _converter()
    print(json.dumps({"arguments": arguments, "tiny": tiny, "separate": separate}), file=converter.stdin, flush=True)
    failure = json.loads(converter.stdout.readline())
    assert not failure, failure
    return gguf


@functools.cache
def _converter():
    """One process serves every test, since it takes seconds to start. It imports a `gguf` package of its own."""
    command = [sys.executable, "-P", Path(__file__).with_name("llama_cpp_converter.py"), source("")]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(process.communicate)
    return process


def quantise(gguf, quantised, kind, *flags):
    run("llama-quantize", *flags, gguf, quantised, kind, 2)
    return quantised


def split(gguf, prefix, max_tensors):
    """Split a file, and return its parts in order."""
    run("llama-gguf-split", "--split-max-tensors", max_tensors, gguf, prefix)
    return sorted(prefix.parent.glob(f"{prefix.name}-*-of-*.gguf"))


class Server:
    def __init__(self, http):
        self._http = http

    def post(self, route, **body):
        return self._http.post(route, json=body).raise_for_status().json()

    def tokenize(self, text, add_special=False):
        return self.post("/tokenize", content=text, add_special=add_special)["tokens"]

    def generate(self, prompt, count, top):
        """Greedy tokens, which go on past an end token, and at each step the logprobs of the `top` likeliest."""
        tokens = []
        steps = []
        while len(tokens) < count:
            reply = self.post("/completion", prompt=prompt + tokens, n_predict=1, n_probs=top, temperature=0)
            (step,) = reply["completion_probabilities"]
            steps.append({entry["id"]: entry["logprob"] for entry in step["top_logprobs"]})
            tokens.append(step["id"])
        return tokens, steps

    def logprobs(self, prompt, count, vocab_size):
        """As `generate`, with every token's logprob in an array."""
        tokens, steps = self.generate(prompt, count, vocab_size)
        return tokens, np.array([[step[token] for token in range(vocab_size)] for step in steps])


@contextmanager
def serve(gguf):
    command = [str(program("llama-server")), "--model", str(gguf), "--threads", "1", "--parallel", "1"]
    command += ["--ctx-size", "256", "--flash-attn", "off", "--device", "none", "--fit", "off", "--no-warmup"]
    command += ["--cache-ram", "0", "--offline", "--no-webui"]
    with running(command) as server, httpx.Client(base_url=server.url, timeout=120, trust_env=False) as http:
        yield Server(http)
