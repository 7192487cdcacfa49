"""How far each quantised format moves the next-token distribution from bf16, in Tercel and in llama.cpp.

llama-perplexity saves its tokens and its logprobs over the whole vocabulary. Tercel reads the same tokens, and the
same code compares each side with its own bf16.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from comparison.setup import GGUF_TYPES, SMOLLM2, Setup, model_folder
from numpy.typing import NDArray

from tercel.backends.base import Floats, WeightFormat
from tercel.backends.cpu import CpuBackend
from tercel.core.errors import TercelError
from tercel.core.step import Span, Step
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import read_config
from tercel.loader.weights import CheckpointWeights
from tercel.models.causal_lm import CausalLM
from tercel.models.executor import Executor
from tercel.text.prompt_file import read_prompts

FORMAT_VERSION = 1
PASSAGE = 512
PAGE = 16
SCORED = range(PASSAGE // 2, PASSAGE - 1)  # the positions that llama-perplexity saves
FLOOR = 16  # llama-perplexity raises every logprob to within this of the best


def llama_logprobs(
    setup: Setup, model: str, fmt: WeightFormat, text: Path, passages: int
) -> tuple[NDArray[np.int32], Floats]:
    """Run llama-perplexity. Returns its tokens, [passages, PASSAGE], and the logprobs at each scored position."""
    saved = text.with_name("logprobs")
    command = [setup.program("llama-perplexity"), "--model", setup.gguf(model, fmt), "--file", text, "--no-warmup"]
    command += [
        "--ctx-size",
        PASSAGE,
        "--batch-size",
        PASSAGE,
        "--chunks",
        passages,
        "--threads",
        setup.backend.threads,
    ]
    done = subprocess.run([*map(str, command), "--save-all-logits", saved], capture_output=True, errors="replace")
    if done.returncode or saved.stat().st_size < 20:
        raise TercelError(f"llama-perplexity failed:\n{done.stderr[-2000:]}")
    with saved.open("rb") as file:
        _, vocab_size, count = np.fromfile(file, np.int32, 3, offset=len("_logits_"))
        tokens = np.fromfile(file, np.int32, count * PASSAGE).reshape(count, PASSAGE)
        layout = [("scale", "f4"), ("lowest", "f4"), ("steps", "u2", vocab_size + vocab_size % 2)]
        rows = np.fromfile(file, np.dtype(layout))
    return tokens, normalised(rows["lowest"][:, None] + rows["scale"][:, None] * rows["steps"][:, :vocab_size])


def tercel_logprobs(setup: Setup, name: str, fmt: WeightFormat, tokens: NDArray[np.int32]) -> Floats:
    folder = model_folder(name)
    model = CausalLM(CheckpointWeights(Checkpoint(folder), setup.backend, fmt), read_config(folder))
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


def measure(setup: Setup, model: str, text: Path, passages: int) -> list[dict[str, Any]]:
    tokens, their_bf16 = llama_logprobs(setup, model, "bf16", text, passages)
    our_bf16 = tercel_logprobs(setup, model, "bf16", tokens)
    rows = [("Tercel bf16, from llama.cpp BF16", setup.weight_bytes(model, "bf16"), divergence(their_bf16, our_bf16))]
    for fmt in list(GGUF_TYPES)[1:]:
        ours = divergence(our_bf16, tercel_logprobs(setup, model, fmt, tokens))
        theirs = divergence(their_bf16, llama_logprobs(setup, model, fmt, text, passages)[1])
        rows.append((f"Tercel {fmt}", setup.weight_bytes(model, fmt), ours))
        rows.append((f"llama.cpp {GGUF_TYPES[fmt]}", setup.gguf(model, fmt).stat().st_size, theirs))
    return [{"weights": name, "bytes": size, "positions": len(our_bf16), **figures} for name, size, figures in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bin", type=Path, help="the folder with llama-perplexity")
    parser.add_argument("gguf_folder", type=Path, help="as for compare.py")
    parser.add_argument("prompts", type=Path, help="a prompt file; its longest prompts are the text")
    parser.add_argument("--model", default=SMOLLM2.format("1.7B"))
    parser.add_argument(
        "--passages", "--windows", type=int, default=4, help=f"of {PASSAGE} tokens; their second halves count"
    )
    parser.add_argument("--threads", type=int)
    parser.add_argument("--out", type=Path, help="also write the figures to this JSON file")
    arguments = parser.parse_args()

    setup = Setup(arguments.llama_bin, arguments.gguf_folder, CpuBackend(arguments.threads))
    texts = [one.prompt or str((one.messages or [{}])[-1].get("content")) for one in read_prompts(arguments.prompts)]
    with tempfile.TemporaryDirectory() as folder:
        # The starts of many texts, rather than the whole of one.
        text = Path(folder, "text")
        text.write_text("\n\n".join(one[:2000] for one in sorted(texts, key=len, reverse=True)), encoding="utf-8")
        rows = measure(setup, arguments.model, text, arguments.passages)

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
