"""Drives an engine loop, and joins each request's deltas."""

from dataclasses import dataclass, field

from tercel.core.config import EngineConfig
from tercel.core.request import LogprobOptions, Request, SamplingParams
from tercel.core.step import Span, StateSlots
from tercel.engine.build import build_engine

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass
class Answer:
    """A request's joined deltas. Equality ignores `last`, the last delta, whose counts depend on the schedule."""

    tokens: list = field(default_factory=list)
    text: str = ""
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish: object = None
    last: object = field(default=None, compare=False, repr=False)

    def extend(self, delta):
        assert self.finish is None
        self.tokens += delta.token_ids
        self.text += delta.text
        self.logprobs += delta.logprobs
        self.prompt_logprobs += delta.prompt_logprobs
        self.finish = delta.finish
        self.last = delta


def start(model, **flags):
    return build_engine(EngineConfig(str(model), **{"max_total_tokens": 4096, **flags}))


def span_in(executor, start, run, tokens, parents=()):
    """A span over the first pages of the executor's store, in order."""
    shape = executor.store.shape
    pages = min(count for group, count in zip(shape.groups, shape.pages, strict=True) if not group.recurrent)
    states = {index: StateSlots(live=0) for index, group in enumerate(shape.groups) if group.recurrent}
    return Span([range(pages)] * len(shape.groups), pages * shape.page_size, start, run, tokens, parents, states)


def request(prompt, rid="r", *, prompt_start=None, top=2, temperature=0.0, **sampling):
    params = SamplingParams(temperature=temperature, **sampling)
    return Request(str(rid), list(prompt), params, logprobs=LogprobOptions(top, prompt_start=prompt_start))


def step(loop, answers):
    """Run one step, add its deltas to `answers`, and audit the pages and the queue's total."""
    for delta in loop.step():
        answers.setdefault(delta.rid, Answer()).extend(delta)
    loop.scheduler.pool.audit(loop.scheduler.leases)
    assert loop.scheduler.waiting_tokens == sum(len(seq.tokens) for seq in loop.scheduler.waiting)


def run(loop, requests):
    answers = {}
    for entry in requests:
        loop.add(entry)
    while loop.busy:
        step(loop, answers)
    assert loop.load().held_tokens == 0
    return [answers[entry.rid] for entry in requests]


def accepted(answers):
    return sum(answer.last.speculation.accepted for answer in answers)


def watch_drafts(drafter, on_row):
    """Call on_row(the text up to and including a node, the draft's logits after it) for every expanded node."""
    compute = drafter._logits

    def watched(frontier):
        logits = compute(frontier)
        nodes = [(tree, node) for tree, expanded in frontier.items() for node in expanded]
        for (tree, node), row in zip(nodes, logits, strict=True):
            path = []
            while node:
                path.insert(0, tree.tokens[node])
                node = tree.parents[node]
            on_row((*tree.seq.tokens, *path), row.copy())
        return logits

    drafter._logits = watched
