"""Runs conversations on the engine, and records the hidden states that the target computes anyway."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from tercel.backends import create_backend
from tercel.backends.base import Tensor
from tercel.core.config import EngineConfig
from tercel.core.errors import TercelError
from tercel.core.output import Delta
from tercel.core.request import Request, SamplingParams
from tercel.drafting.base import Drafter, DraftNeeds, Outcome
from tercel.engine.assembly import build_loop
from tercel.loader.placement import Placement
from tercel.runner.eager import build_eager_runner
from tercel.runner.loading import load_models
from tercel.training.batches import ROWS
from tercel.training.corpus import ANSWER, GIVEN, SYNTHETIC, Conversation
from tercel.training.prompts import PromptSource, Turn


@dataclass(slots=True)
class _Recording:
    turns: list[Turn]  # the running one first
    features: NDArray[ml_dtypes.bfloat16]
    tokens: list[int] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)

    def extend(self, tokens: Sequence[int], source: int) -> None:
        self.tokens += tokens
        self.sources += [source] * len(tokens)

    def finish(self) -> Conversation | None:
        """Cut the conversation after the last token that the target wrote, since no later states are known."""
        length = len(bytes(self.sources).rstrip(bytes([GIVEN])))
        if length < 3:
            return None
        features = torch.from_numpy(self.features[: length - 1].view(np.int16)).view(torch.bfloat16)
        sources = torch.tensor(self.sources[:length], dtype=torch.uint8)
        return Conversation(torch.tensor(self.tokens[:length]), sources, features)


class Recorder(Drafter):
    """Records conversations. It takes a drafter's place, because drafters are shown the target's hidden states."""

    def __init__(self, config: EngineConfig, taps: tuple[int, ...], hidden_size: int, prompts: PromptSource) -> None:
        self.needs = DraftNeeds(taps=taps)
        self.written_tokens = 0
        self._prompts = prompts
        self._width = len(taps) * hidden_size
        self._recordings: dict[str, _Recording] = {}
        self._backend = create_backend(config.device, config.threads)
        models = load_models(config, Placement(self._backend), progress=False)
        runner = build_eager_runner(models, models.allocate(models.pool_shape), observer=self)
        self._loop = build_loop(models.describe(models.pool_shape), models.tokenizer, runner)
        self._room = min(self._loop.info.room, ROWS)  # a conversation must fit in one training batch

    def record(self, first_number: int, seed: int, go_on: Callable[[], bool]) -> Iterator[tuple[int, Conversation]]:
        """Run conversations while `go_on()` is true. Yield each with its number as it ends, and last the unfinished."""
        info = self._loop.info
        number = first_number
        while go_on():
            if len(self._recordings) < info.config.max_running_requests:
                # Only one starts in each step, so that the first ones finish even if the time is short.
                features = np.empty((self._room, self._width), ml_dtypes.bfloat16)
                self._recordings[str(number)] = _Recording(self._prompts(number), features)
                if not self._start_turn(str(number), seed):
                    raise TercelError(f"the model's context of {self._room} tokens is too short for a conversation")
                number += 1
            for delta in self._loop.step():
                if self._take(delta) and not self._start_turn(delta.rid, seed):
                    yield from self._finish(delta.rid)
        for rid in list(self._recordings):
            yield from self._finish(rid)

    def observe(self, outcomes: Sequence[Outcome], features: Tensor | None) -> None:
        assert features is not None
        states = self._backend.to_numpy(features)
        for outcome in outcomes:
            recorded = self._recordings[outcome.seq.request.rid].features
            recorded[outcome.start : outcome.start + len(outcome.rows)] = states[outcome.rows]

    def _start_turn(self, rid: str, seed: int) -> bool:
        """Start a conversation's next turn. Returns False if it has none left, or no room for one."""
        recording = self._recordings[rid]
        if not recording.turns:
            return False
        turn = recording.turns[0]
        room = self._room - len(recording.tokens) - len(turn.lead_in)
        if room < 2:
            return False
        recording.extend(turn.lead_in, GIVEN)
        sampling = SamplingParams(
            max_new_tokens=min(turn.most_tokens, room),
            min_new_tokens=min(turn.least_tokens, room),
            temperature=turn.temperature,
            min_p=0.02,
            sampling_seed=seed << 32 | int(rid),
        )
        # With its own salt, a turn reuses only the KV of its own conversation, whose states are recorded already.
        self._loop.add(Request(rid, list(recording.tokens), sampling, cache_salt=rid, speculate=False))
        return True

    def _take(self, delta: Delta) -> bool:
        """Add a delta's tokens to its recording, and return whether the turn has ended."""
        recording = self._recordings[delta.rid]
        recording.extend(delta.token_ids, ANSWER if recording.turns[0].is_answer else SYNTHETIC)
        self.written_tokens += len(delta.token_ids)
        if delta.finish is None:
            return False
        if delta.finish.reason == "error":
            raise TercelError(f"the target failed: {delta.finish.message}")
        recording.turns.pop(0)
        if delta.finish.reason == "stop" and recording.turns:  # drop the end token, since the next lead-in has its own
            recording.tokens.pop()
            recording.sources.pop()
        return True

    def _finish(self, rid: str) -> Iterator[tuple[int, Conversation]]:
        conversation = self._recordings.pop(rid).finish()
        if conversation:
            yield int(rid), conversation
