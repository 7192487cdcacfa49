"""Prompts, in a ragged pass of their own outside the graphs. A prompt's last token is left to the round."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tercel.backends.cuda.backend import on_device
from tercel.backends.cuda.device import upload_ints
from tercel.core.step import Step
from tercel.drafting.base import Outcome
from tercel.runner.graph.logprobs import Logprobs
from tercel.runner.graph.round import DeviceRound
from tercel.runner.output_processor import OutputProcessor, positions_to_score
from tercel.scheduling.sequence import ScheduledSequence, SequenceState

SCORED_AT_ONCE = 256  # prompt rows whose logits are in the device's memory together


@dataclass(slots=True)
class LaunchedChunk:
    """One sequence's share of a prefill pass."""

    seq: SequenceState
    run: int
    scores: list[tuple[Logprobs, list[int]]]  # each with the tokens that it scores

    def settle(self, processor: OutputProcessor) -> None:
        self.seq.computed += self.run
        for logprobs, tokens in self.scores:
            processor.add_prompt_logprobs([logprobs.entry(row, token) for row, token in enumerate(tokens)])
        if self.seq.pending == 0:
            processor.finish_without_tokens()


def launch_prefill(round_: DeviceRound, chunks: Sequence[ScheduledSequence]) -> list[LaunchedChunk]:
    """Launch the passes that write the chunks' KV, the target's and a head's, and their prompt logprobs."""
    spans = []
    outcomes = []
    scored_positions = []
    scored_rows = list[int]()
    row = 0
    for chunk in chunks:
        seq = chunk.seq
        spans.append(seq.span(seq.computed, chunk.run, seq.tokens[seq.computed : seq.computed + chunk.run]))
        outcomes.append(Outcome(seq, seq.computed, range(row, row + chunk.run)))
        positions = positions_to_score(seq, chunk.run)
        scored_positions.append(positions)
        scored_rows += [row + position - seq.computed for position in positions]
        row += chunk.run
    hidden, features = round_.executors.target.forward(Step(spans, scored_rows, round_.taps))
    round_.executors.target.commit(spans, [()] * len(spans))
    if round_.drafter and not round_.draft_is_lazy:
        round_.drafter.read(outcomes, features)
    hidden_by_chunk = on_device(hidden).split([len(positions) for positions in scored_positions])
    return [
        LaunchedChunk(chunk.seq, chunk.run, _launch_scores(round_, chunk.seq, positions, own_hidden))
        for chunk, positions, own_hidden in zip(chunks, scored_positions, hidden_by_chunk, strict=True)
    ]


def _launch_scores(
    round_: DeviceRound, seq: SequenceState, positions: range, hidden: Tensor
) -> list[tuple[Logprobs, list[int]]]:
    """Launch the logprobs of the token after each position. `hidden` has a row for each position."""
    options = seq.request.logprobs
    scores = []
    for first in range(0, len(positions), SCORED_AT_ONCE):
        assert options
        part = slice(first, first + SCORED_AT_ONCE)
        tokens = [seq.tokens[position + 1] for position in positions[part]]
        logits = on_device(round_.target.project(hidden[part]))
        uploaded = upload_ints(round_.device, tokens)
        scores.append((Logprobs(round_.device, logits, uploaded, [options] * len(tokens), [1.0] * len(tokens)), tokens))
    return scores
