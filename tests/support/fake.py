"""Fake models whose logits are a hash of exactly what a row can see through its slots and its mask.

A wrong slot, mask or position, or an early free, changes their output. They also advance a fake clock, so that the
planner's choices repeat from run to run.
"""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from tercel.backends.cpu import CpuBackend
from tercel.core.config import EngineConfig
from tercel.core.info import EngineInfo
from tercel.core.step import ROOT
from tercel.drafting.costs import measure_costs
from tercel.drafting.eagle import EagleDrafter
from tercel.drafting.shape import DraftShape
from tercel.drafting.standalone import StandaloneDrafter
from tercel.engine.startup import assemble
from tercel.models.base import StepOutput
from tercel.text.tokenizer import Tokenizer
from tests.support.tiny import write_tokenizer

VOCAB = 12
EOS = 0
_PRIME = 16_777_213  # below 2^24, so that a state survives as a float32
_NOISE = np.random.default_rng(0).normal(size=(4099, VOCAB)).astype(np.float32)


def next_state(state, token, position):
    """A state is a hash of the text, and its remainder by VOCAB is the last token."""
    return (state * 7919 + token * 104_729 + position * 31 + 17) % _PRIME // VOCAB * VOCAB + token


def state_of(tokens):
    state = 0
    for position, token in enumerate(tokens):
        state = next_state(state, token, position)
    return state


def logits_of(states, blur=0.0, habit=2.5):
    """A habit of counting upwards makes the text repeat itself, so that lookup has something to find."""
    states = np.asarray(states, np.int64).reshape(-1)
    logits = _NOISE[states % 4099] + blur * _NOISE[states % 4093]
    logits[np.arange(len(states)), states % VOCAB % 5 + 1] += habit
    logits[:, EOS] -= 1
    return logits


class FakeClock:
    now = 0.0

    def __call__(self):
        return self.now


class ArrayBackend:
    """The real sampling kernels, over plain arrays."""

    def __init__(self):
        real = CpuBackend(1)
        self.sample = real.sample
        self.top_logprobs = real.top_logprobs
        self.rank_drafts = real.rank_drafts

    def take(self, x, rows):
        return x[list(rows)]

    def to_numpy(self, x):
        return x

    from_numpy = to_numpy


@cache
def _shared_parts():
    with tempfile.TemporaryDirectory() as folder:
        return ArrayBackend(), Tokenizer(write_tokenizer(Path(folder), VOCAB))


class FakeModel:
    vocab_size = VOCAB
    token_ids = None
    kv_bytes_per_token = 0
    active_share = 1.0

    def __init__(self, clock, seconds, blur=0.0, habit=2.5):
        self.backend = _shared_parts()[0]
        self.clock = clock
        self.seconds = seconds
        self.blur = blur
        self.habit = habit
        self.rows = 0

    def allocate_kv(self, pages, page_size):
        self.page_size = page_size
        self.slots = [(0, 0)] * (pages * page_size)

    def forward(self, step):
        states = []
        inputs = iter(step.features[:, 0].astype(int).tolist()) if step.features is not None else None
        for span in step.spans:
            states += self._span_states(span, inputs)
        self.clock.now += self.seconds(len(states))
        self.rows += len(states)
        states = np.array(states, np.float32).reshape(-1, 1)
        return StepOutput(states[list(step.output_rows)], states if step.taps else None)

    def logits(self, hidden):
        return logits_of(hidden, self.blur, self.habit)

    def move_kv(self, sources, targets):
        for source, target in zip(sources, targets, strict=True):
            self.slots[target] = self.slots[source]

    def _span_states(self, span, inputs):
        tree_start = span.start + span.run
        first_new_node = tree_start + len(span.parents) - (len(span.tokens) - span.run)
        tokens = iter(span.tokens)
        outputs = []

        def visit(index, seen, position, is_row):
            slot = span.pages[index // self.page_size] * self.page_size + index % self.page_size
            if is_row:
                self.slots[slot] = self._entry(seen, next(tokens), position, inputs)
            seen = self._read(seen, self.slots[slot], position)
            if is_row:
                outputs.append(seen)
            return seen

        seen = None
        for index in range(tree_start):
            seen = visit(index, seen, index, index >= span.start)
        views = {ROOT: (seen, tree_start)}
        for node, parent in enumerate(span.parents):
            before, position = views[parent]
            index = tree_start + node
            views[node] = (visit(index, before, position, index >= first_new_node), position + 1)
        return outputs

    def _entry(self, seen, token, position, inputs):
        return token, next_state(seen or 0, token, position)

    def _read(self, seen, entry, position):
        """A slot that was written for another context or position spoils every row that sees it."""
        token, written = entry
        state = next_state(seen or 0, token, position)
        return state if state == written else next_state(state, token, written)


class FakeHead(FakeModel):
    """Given the true state at i and token i + 1, it reaches the true state at i + 1."""

    taps = (1,)

    def fuse(self, target_features):
        return target_features

    def _entry(self, seen, token, position, inputs):
        return token, next(inputs)

    def _read(self, seen, entry, position):
        token, given = entry
        return next_state(given if seen in (None, given) else given + seen + 1, token, position + 1)


def flat_then_linear(base, knee):
    return lambda rows: base * max(1 + rows / knee / 10, rows / knee)


def fake_engine(algorithm="NONE", *, tokens=4096, draft_cost=0.04, blur=0.5, habit=2.5, knee=16, **flags):
    has_model = algorithm in ("STANDALONE", "EAGLE")
    config = EngineConfig(
        "fake", speculative_algorithm=algorithm, speculative_draft_model_path="fake" if has_model else None, **flags
    )
    pages = tokens // config.page_size
    shape = DraftShape.from_config(config)
    clock = FakeClock()
    room = pages * config.page_size
    info = EngineInfo(config, "", "Fake", "fake", VOCAB, [EOS], {}, config.context_length or room, room, "", "")
    target = FakeModel(clock, flat_then_linear(1.0, knee), habit=habit)
    drafter = None
    target.allocate_kv(pages, config.page_size)
    if has_model:
        draft = (FakeHead if algorithm == "EAGLE" else FakeModel)(
            clock, flat_then_linear(draft_cost, knee), blur, habit
        )
        draft.allocate_kv(pages, config.page_size)
        if algorithm == "EAGLE":
            drafter = EagleDrafter(draft, 1, shape, measure_costs(draft, config.page_size, 1, clock, 1), clock)
        else:
            drafter = StandaloneDrafter(draft, shape, measure_costs(draft, config.page_size, 1, clock), clock)
    loop = assemble(info, _shared_parts()[1], target, 1, drafter, shape, clock)
    loop.clock = clock
    loop.drafter = drafter
    return loop
