"""What each weight format costs in accuracy, beside simulations of llama.cpp's Q8_0 and Q4_0."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax

from tercel.backends.base import WeightFormat
from tercel.backends.cpu import CpuBackend
from tercel.core.step import Span, Step
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import read_config
from tercel.loader.hub import find_model
from tercel.loader.weights import CheckpointWeights
from tercel.models.causal_lm import CausalLM
from tercel.models.executor import Executor
from tercel.text.tokenizer import Tokenizer

PASSAGE_TOKENS = 128


def round_like_ggml(x: np.ndarray, bits: int) -> np.ndarray:
    """Round in groups of 32 with a float16 scale. Q8_0 puts the extreme value at 127, and Q4_0 at -8."""
    groups = x.astype(np.float32).reshape(-1, 32)
    extreme = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1)
    scale = np.where(extreme == 0, 1, extreme / (127 if bits == 8 else -8))
    levels = np.minimum(np.rint(groups / scale), 2 ** (bits - 1) - 1)
    return (levels * scale.astype(np.float16)).reshape(x.shape)


class GgmlSimulation(CpuBackend):
    """Rounds as llama.cpp does. Activations are Q8_0, and so are embeddings (6.6 or 8.5 bits in its Q4_0 files)."""

    def __init__(self, bits: int, vocabulary: int) -> None:
        super().__init__()
        self.bits = bits
        self.vocabulary = vocabulary

    def make_matrix(self, parts: Sequence[np.ndarray], fmt: WeightFormat, **options: Any) -> Any:
        bits = 8 if len(parts[0]) == self.vocabulary else self.bits
        return super().make_matrix([round_like_ggml(part, bits) for part in parts], "f32", **options)

    def linear(self, x: Any, matrix: Any, norm: Any = None, residual: Any = None) -> Any:
        rounded = round_like_ggml(self.to_numpy(x if norm is None else self.norm(x, norm)), 8)
        return super().linear(self.from_numpy(rounded), matrix, None, residual)


def logprobs(checkpoint: Checkpoint, backend: CpuBackend, fmt: WeightFormat, passages: np.ndarray) -> np.ndarray:
    """Compute the logprobs of every token after every position, as [passage, position, token]."""
    model = CausalLM(CheckpointWeights(checkpoint, backend, fmt), read_config(checkpoint.path))
    count, length = passages.shape
    executor = Executor.alone(model, count, length)
    spans = [Span([[page]], length, 0, length, tokens.tolist()) for page, tokens in enumerate(passages)]
    logits = model.logits(executor.forward(Step(spans, range(passages.size))).hidden)
    return log_softmax(logits, -1).reshape(count, length, -1)


def compare(folder: Path, passages: np.ndarray) -> dict[str, tuple[float, float]]:
    """Per format: the mean KL divergence from float32, and the mean gap in the logprob of the text's own tokens."""
    checkpoint = Checkpoint(folder)
    reference = logprobs(checkpoint, CpuBackend(), "f32", passages)
    vocabulary = read_config(folder).vocab_size
    cases: dict[str, tuple[Callable[[], CpuBackend], WeightFormat]] = {
        "bf16": (CpuBackend, "bf16"),
        "int8": (CpuBackend, "int8"),
        "Q8_0": (partial(GgmlSimulation, 8, vocabulary), "f32"),
        "int4": (CpuBackend, "int4"),
        "Q4_0": (partial(GgmlSimulation, 4, vocabulary), "f32"),
    }
    results = {}
    for name, (make_backend, fmt) in cases.items():
        gaps = reference - logprobs(checkpoint, make_backend(), fmt, passages)
        own = np.take_along_axis(gaps[:, :-1], passages[:, 1:, None], -1)
        results[name] = float((np.exp(reference) * gaps).sum(-1).mean()), float(np.abs(own).mean())
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="a text file; the passages are spread evenly over it")
    parser.add_argument("--passages", type=int, default=8)
    args = parser.parse_args()

    folder = find_model(args.model, None, None, progress=False)
    tokens = np.array(Tokenizer(folder).encode(args.text.read_text(encoding="utf-8")))
    if len(tokens) < args.passages * PASSAGE_TOKENS:
        parser.error(f"{args.text} has {len(tokens)} tokens, too few for {args.passages} passages")
    starts = np.linspace(0, len(tokens) - PASSAGE_TOKENS, args.passages, dtype=int)
    for name, (divergence, gap) in compare(folder, tokens[starts[:, None] + np.arange(PASSAGE_TOKENS)]).items():
        print(f"{name}: KL divergence {divergence:.5f}, mean logprob gap {gap:.4f}")


if __name__ == "__main__":
    main()
