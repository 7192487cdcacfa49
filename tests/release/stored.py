"""Making and using the files that Tercel stores. The recorder does so with a release, and the tests with today's code.

Commands run inside a folder that `prepare` has filled, and take relative paths, so no stored file names a machine.
"""

import json
import os
import re
import signal
import subprocess
import zipfile
from unittest import mock

import xxhash

import tercel as package
from tests.release.facts import PORTABLE_ISA, command, tercel
from tests.release.model import write_model
from tests.support.server import serve

QUANTIZATIONS = ("int8", "int4")
_PROMPTS = [
    {"messages": [{"role": "user", "content": "Hello"}], "category": "chat", "id": 7},
    {"turns": ["Why?", "And then?"], "category": "chat"},
    {"prompt": "Once upon a time"},
    *({"text": f"Line {number}"} for number in range(9)),
]
TRAIN = ("train", "model", "--out", "head", "--prompts", "prompts.jsonl", "--threads", 1)
_IDENTITY_BYTES = slice(16, 32)  # in a packed file's header, after the magic and the version


def prepare(folder):
    write_model(folder / "model")
    (folder / "prompts.jsonl").write_text("".join(json.dumps(prompt) + "\n" for prompt in _PROMPTS))
    return folder


def _run(folder, *arguments):
    result = tercel(*arguments, cwd=folder)
    assert result.returncode == 0, result.stderr
    return result


def _portable_engine(model, **flags):
    with mock.patch.dict(os.environ, TERCEL_ISA=PORTABLE_ISA):
        return package.Engine(model, device="cpu", threads=1, max_total_tokens=4096, **flags)


def train_until(folder, pattern, minutes):
    """Interrupt the run in `head` when a line of its log matches, and return that match."""
    with subprocess.Popen(command(*TRAIN, "--minutes", minutes), stderr=subprocess.PIPE, text=True, cwd=folder) as run:
        log = ""
        while not re.search(pattern, log):
            line = run.stderr.readline()
            assert line, log
            log += line
        run.send_signal(signal.SIGINT)
        log += run.stderr.read()
    assert run.returncode == 130, log
    return re.search(pattern, log)


def finish_training(folder, *flags):
    """Resume the run in `head` with less time than it has used, so that it writes its head at once."""
    return _run(folder, *TRAIN, "--minutes", 0.05, *flags)


def drafts(model, head):
    """For each of many short prompts: the answer, and how many passes accepted 0, 1, 2... of the head's drafts."""
    flags = {
        "speculative_draft_model_path": head,
        "speculative_draft_model_quantization": "unquant",
        "speculative_adaptive": False,
    }
    prompts = [f"u:Question {number}<|end|>a:{chr(65 + number)}" for number in range(32)]
    with _portable_engine(model, **flags) as engine:
        replies = engine.generate(prompts, {"temperature": 0, "max_new_tokens": 16, "ignore_eos": True})
    return [
        {"tokens": reply["output_ids"], "accepted": reply["meta_info"]["spec_correct_drafts_histogram"]}
        for reply in replies
    ]


def write_answers(folder):
    flags = ("--max-tokens", 4, "--temperature", 0, "--device", "cpu", "--threads", 1, "--max-total-tokens", 1024)
    _run(folder, "generate", "model", "--input", "prompts.jsonl", "--output", "answers.jsonl", *flags)
    return folder / "answers.jsonl"


def write_bench_report(folder):
    with serve("--threads", 1, "--max-total-tokens", 1024, model=folder / "model") as server:
        _run(folder, "bench", server.url, "--prompts", "prompts.jsonl", "--max-tokens", 64, "--report", "bench.json")
    return folder / "bench.json"


def write_wide_model(folder):
    """Its gate and up projections are just large enough to be cached. With plain norms, all CPUs quantise it alike."""
    return write_model(folder, mlp_size=4096, layers=1, norm_spread=0)


def quantised_logprobs(model, cache_home, **flags):
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache_home)), _portable_engine(model, **flags) as engine:
        reply = engine.generate("Once upon a time", {"max_new_tokens": 0}, return_logprob=True, logprob_start_len=0)
    return reply["meta_info"]["input_token_logprobs"]


def unpack_cache(path, model, cache_home):
    """Lay out a pinned cache as if its release had written it for this copy of the model, and return its files.

    A packed file is tied to the model's path and to its files' change times, so a plain copy would never be read.
    """
    weights = model / "model.safetensors"
    sources = [(weights.name, weights.stat().st_size, weights.stat().st_ctime_ns)]
    model_key = xxhash.xxh3_64_hexdigest(bytes(model.resolve()))
    files = []
    with zipfile.ZipFile(path) as archive:
        layout = f"{archive.read('layout').decode()} {PORTABLE_ISA}"
        for name in set(archive.namelist()) - {"layout"}:
            content = bytearray(archive.read(name))
            content[_IDENTITY_BYTES] = xxhash.xxh3_128_digest(repr((layout, sources)).encode())
            file = cache_home / "tercel" / "packed" / f"{model_key}-{name}"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
            files.append(file)
    return files
