"""How far each quantised format moves the next-token distribution from bf16, in Tercel and in llama.cpp.

llama-perplexity saves its tokens and its logprobs over the whole vocabulary. Tercel reads the same tokens, and the
same code compares each side with its own bf16.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from gguf import GGUFReader
from numpy.typing import NDArray

from benchmarks.comparison.setup import SMOLLM2, Setup, model_folder
from tercel.backends.base import Floats, WeightFormat
from tercel.backends.cpu import CpuBackend
from tercel.core.errors import TercelError
from tercel.core.step import Span, Step
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import read_config
from tercel.loader.tying import settle_tying
from tercel.loader.weights import CheckpointWeights
from tercel.models.causal_lm import CausalLM
from tercel.models.executor import Executor
from tercel.text.prompt_file import read_prompts

FORMAT_VERSION = 1
PASSAGE = 512
PAGE = 16
SCORED = range(PASSAGE // 2, PASSAGE - 1)  # the positions that llama-perplexity saves
FLOOR = 16  # llama-perplexity raises every logprob to within this of the best
RIVALS: dict[str, WeightFormat] = {"Q8_0": "int8", "Q4_K_M": "int4", "Q4_0": "int4"}


def run_perplexity(program: Path, gguf: Path, text: Path, passages: int, threads: int) -> Path:
    """Have llama-perplexity save its logprobs beside the text, unless it has already done so for these inputs."""
    inputs = repr((text.read_bytes(), passages, gguf.stat().st_mtime_ns, program.stat().st_mtime_ns))
    saved = text.with_name(f"{gguf.stem}-{xxhash.xxh3_64_hexdigest(inputs.encode())}.logprobs")
    if saved.exists():
        return saved
    unfinished = saved.with_suffix(".unfinished")
    command = [program, "--model", gguf, "--file", text, "--no-warmup", "--ctx-size", PASSAGE, "--batch-size", PASSAGE]
    command += ["--chunks", passages, "--threads", threads, "--save-all-logits", unfinished]
    done = subprocess.run([*map(str, command)], capture_output=True, errors="replace")
    if done.returncode or unfinished.stat().st_size < 20:
        raise TercelError(f"llama-perplexity failed:\n{done.stderr[-2000:]}")
    return unfinished.replace(saved)


def read_logprobs(saved: Path) -> tuple[NDArray[np.int32], Floats]:
    """Returns llama-perplexity's tokens, [passages, PASSAGE], and the logprobs at each scored position."""
    with saved.open("rb") as file:
        _, vocab_size, count = np.fromfile(file, np.int32, 3, offset=len("_logits_"))
        tokens = np.fromfile(file, np.int32, count * PASSAGE).reshape(count, PASSAGE)
        layout = [("scale", "f4"), ("lowest", "f4"), ("steps", "u2", vocab_size + vocab_size % 2)]
        rows = np.fromfile(file, np.dtype(layout))
    return tokens, normalised(rows["lowest"][:, None] + rows["scale"][:, None] * rows["steps"][:, :vocab_size])


def llama_logprobs(setup: Setup, gguf: Path, text: Path, passages: int) -> tuple[NDArray[np.int32], Floats]:
    return read_logprobs(run_perplexity(setup.program("llama-perplexity"), gguf, text, passages, setup.backend.threads))


def tercel_logprobs(backend: CpuBackend, folder: Path, fmt: WeightFormat, tokens: NDArray[np.int32]) -> Floats:
    checkpoint = Checkpoint(folder)
    config = settle_tying(checkpoint, read_config(folder))
    model = CausalLM(CheckpointWeights(checkpoint, backend, fmt), config)
    executor = Executor.alone(model, PASSAGE // PAGE, PAGE)
    steps = [
        Step([Span([range(PASSAGE // PAGE)], PASSAGE, 0, PASSAGE, passage)], SCORED) for passage in tokens.tolist()
    ]
    return np.concatenate([normalised(model.logits(executor.forward(step).hidden)) for step in steps])


def normalised(logits: Floats) -> Floats:
    """Log-softmax under llama-perplexity's floor, so that both sides lose the same tail."""
    shifted = np.maximum(logits - logits.max(axis=1, keepdims=True), -FLOOR)
    logprobs: Floats = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return logprobs


def divergence(reference: Floats, other: Floats) -> dict[str, float]:
    each = (np.exp(reference) * (reference - other)).sum(axis=1, dtype=np.float64)
    return {
        "mean_kl": float(each.mean()),
        "standard_error": float(each.std() / np.sqrt(len(each))),
        "p99_kl": float(np.percentile(each, 99)),
        "same_top_token": float((reference.argmax(axis=1) == other.argmax(axis=1)).mean()),
    }


def measure(setup: Setup, model: str, kinds: Sequence[str], text: Path, passages: int) -> list[dict[str, Any]]:
    """Compare each kind of GGUF file with the format of Tercel's that it is a rival of."""
    folder = model_folder(model)
    files = {kind: setup.gguf_of_kind(model, kind) for kind in ("BF16", *kinds)}
    tokens, their_bf16 = llama_logprobs(setup, files["BF16"], text, passages)
    our_bf16 = tercel_logprobs(setup.backend, folder, "bf16", tokens)
    rows = [("Tercel bf16, from llama.cpp BF16", setup.weight_bytes(model, "bf16"), divergence(their_bf16, our_bf16))]
    for fmt in dict.fromkeys(RIVALS[kind] for kind in kinds):
        ours = divergence(our_bf16, tercel_logprobs(setup.backend, folder, fmt, tokens))
        rows.append((f"Tercel {fmt}", setup.weight_bytes(model, fmt), ours))
        for kind in (kind for kind in kinds if RIVALS[kind] == fmt):
            theirs = divergence(their_bf16, llama_logprobs(setup, files[kind], text, passages)[1])
            rows.append((f"llama.cpp {kind}", tensor_bytes(files[kind]), theirs))
    return [{"weights": name, "bytes": size, "positions": len(our_bf16), **figures} for name, size, figures in rows]


def tensor_bytes(gguf: Path) -> int:
    """The size of a file's matrices. Its vocabulary and norms are left out, as they are on Tercel's side."""
    return sum(int(tensor.n_bytes) for tensor in GGUFReader(gguf).tensors if len(tensor.shape) > 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bin", type=Path, help="the folder with llama-perplexity")
    parser.add_argument("gguf_folder", type=Path, help="as for compare.py")
    parser.add_argument("prompts", type=Path, help="a prompt file; its longest prompts are the text")
    parser.add_argument("--model", default=SMOLLM2.format("1.7B"))
    parser.add_argument(
        "--passages", "--windows", type=int, default=4, help=f"of {PASSAGE} tokens; their second halves count"
    )
    parser.add_argument("--kinds", nargs="+", choices=RIVALS, default=["Q8_0", "Q4_K_M"], help="of GGUF file")
    parser.add_argument("--keep", type=Path, help="a folder that keeps llama.cpp's logprobs for the next run")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--out", type=Path, help="also write the figures to this JSON file")
    arguments = parser.parse_args()

    setup = Setup(arguments.llama_bin, arguments.gguf_folder, CpuBackend(arguments.threads))
    texts = [one.prompt or str((one.messages or [{}])[-1].get("content")) for one in read_prompts(arguments.prompts)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        # The starts of many texts, rather than the whole of one.
        text = folder / "text"
        text.write_text("\n\n".join(one[:2000] for one in sorted(texts, key=len, reverse=True)), encoding="utf-8")
        rows = measure(setup, arguments.model, arguments.kinds, text, arguments.passages)

    print("| Weights | MB | Mean KL from bf16 | 99th percentile | Same top token |\n|---|--:|--:|--:|--:|")
    line = "| {weights} | {0:.0f} | {mean_kl:.5f} +- {standard_error:.5f} | {p99_kl:.4f} | {same_top_token:.1%} |"
    print(*(line.format(row["bytes"] / 1e6, **row) for row in rows), sep="\n")
    print(f"\n{arguments.model}, {rows[0]['positions']} positions")
    if arguments.out:
        conditions = setup.describe() | {"model": arguments.model, "prompts": arguments.prompts.name}
        report = {"format_version": FORMAT_VERSION, "conditions": conditions, "rows": rows}
        arguments.out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    try:
        main()
    except TercelError as error:
        sys.exit(f"error: {error}")
