"""Prompts, in a ragged pass of their own outside the graphs. The round takes a prompt's last token, and samples."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from tercel.backends.cuda.backend import on_device
from tercel.backends.cuda.device import upload_ints
from tercel.core.step import Step
from tercel.runner.graph.logprobs import Logprobs
from tercel.runner.graph.round import Round
from tercel.runner.output_processor import OutputProcessor

SCORED_AT_ONCE = 256  # prompt rows whose logits are in memory together


@dataclass(slots=True)
class Chunk:
    processor: OutputProcessor
    run: int
    scores: list[tuple[Logprobs, list[int]]] = field(default_factory=list)  # each with the tokens that it scores


def launch_prefill(round_: Round, chunks: Sequence[Chunk]) -> None:
    spans = []
    following = []
    scored = []
    rows = 0
    for chunk in chunks:
        seq = chunk.processor.seq
        start = seq.computed
        end = seq.computed + chunk.run
        spans.append(seq.span(start, chunk.run, seq.tokens[start:end]))
        following.append(seq.tokens[start + 1 : end + 1])
        first, last = (0, 0) if seq.score_from is None else (seq.score_from, min(end, len(seq.request.prompt) - 1))
        scored.append((range(first + rows - start, last + rows - start), seq.tokens[first + 1 : last + 1]))
        rows += chunk.run
    hidden = run_prefill(round_, Step(spans, [row for wanted, _ in scored for row in wanted]), following)
    device = round_.backend.device
    target = round_.target
    for chunk, (_, tokens) in zip(chunks, scored, strict=True):
        for done in range(0, len(tokens), SCORED_AT_ONCE):
            part = tokens[done : done + SCORED_AT_ONCE]
            options = chunk.processor.seq.request.logprobs
            assert options
            logits = on_device(target.project(hidden[: len(part)]))
            hidden = hidden[len(part) :]
            logprobs = Logprobs(device, logits, upload_ints(device, part), [options] * len(part), [1.0] * len(part))
            chunk.scores.append((logprobs, part))


def run_prefill(round_: Round, step: Step, following: Sequence[list[int]]) -> Tensor:
    """Write the target's KV and the draft's. `following` has, for each span, the known tokens after each of its own."""
    hidden, features = round_.executors.target.forward(replace(step, taps=round_.needs.taps))
    draft = round_.executors.draft
    if draft and round_.head:
        assert features is not None
        spans = []
        rows = list[int]()
        first = 0
        for span, tokens in zip(step.spans, following, strict=True):
            spans.append(replace(span, run=len(tokens), tokens=tokens))
            rows += range(first, first + len(tokens))
            first += span.run
        draft.forward(Step(spans, (), features=round_.head.fuse(round_.backend.take(on_device(features), rows))))
    elif draft:
        size = draft.model.vocab_size  # the target's may be padded further
        spans = [replace(span, tokens=[token if token < size else 0 for token in span.tokens]) for span in step.spans]
        draft.forward(Step(spans, ()))
    return on_device(hidden)


def settle_prefill(chunk: Chunk) -> None:
    chunk.processor.seq.computed += chunk.run
    for logprobs, tokens in chunk.scores:
        chunk.processor.add_prompt_logprobs([logprobs.entry(row, token) for row, token in enumerate(tokens)])
