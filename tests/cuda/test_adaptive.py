"""The default configuration with a standalone draft: in bf16, past one tile of context, and on a simulated clock."""

import pytest

from tercel.backends.cuda.layout import DeviceStep
from tercel.models.causal_lm import CausalLM
from tests.support.running import accepted, request, run, start, step
from tests.support.tiny import write_model

SIZES = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_key_value_heads": 1}
FLAGS = {"device": "cuda", "max_running_requests": 1, "chunked_prefill_size": 48}  # a backlog takes two steps
ASKED = request([token * token % 37 for token in range(70)], max_new_tokens=18)


class Clock:
    """Passes cost what they would for an 8B model and a 1B draft. Outside a graph, Python's launches take longer."""

    def __init__(self, device, monkeypatch):
        self.seconds = 0.0
        self.passes = []  # whether each was the draft's
        forward = CausalLM.forward

        def counted(model, step, batches):
            is_draft = model.format == "int8"
            self.passes.append(is_draft)
            self.seconds += (0.001 if is_draft else 0.006) * (1 + step.rows / 300)
            self.seconds += 0 if isinstance(step, DeviceStep) else 0.005
            return forward(model, step, batches)

        def timed(_, region):
            started = self.seconds
            region()
            seconds = self.seconds - started
            return lambda: seconds

        monkeypatch.setattr(CausalLM, "forward", counted)
        monkeypatch.setattr(type(device), "timed", timed)

    def serve(self, loop):
        self.seconds = 0.0
        self.passes = []
        return run(loop, [ASKED])


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("target"), dtype="bfloat16", **SIZES)


@pytest.fixture
def clock(device, monkeypatch):
    if not device.interpreted:
        pytest.skip("a real graph runs no Python, and so would not move the clock")
    return Clock(device, monkeypatch)


@pytest.fixture(scope="module")
def plain(device, target):
    return run(start(target, speculative_algorithm="NONE", **FLAGS), [ASKED])


def test_a_good_draft_pays(clock, target, plain):
    answers = clock.serve(start(target, speculative_draft_model_path=str(target), **FLAGS))
    assert answers == plain
    assert accepted(answers) > 9
    prefill = 2 * 0.012
    assert clock.seconds - prefill < 0.9 * 0.006 * len(plain[0].tokens)


def test_a_useless_draft_goes_idle_and_can_wake_under_a_round_in_flight(clock, target, plain, tmp_path):
    draft = write_model(tmp_path, seed=1, dtype="bfloat16", **SIZES)
    loop = start(target, speculative_draft_model_path=str(draft), speculative_num_draft_tokens=4, **FLAGS)
    assert clock.serve(loop) == plain
    assert any(clock.passes)
    assert not any(clock.passes[-6:])

    short = request([3, 1, 4], max_new_tokens=8)
    clock.passes = []
    loop.add(short)
    answers = {}
    for _ in range(4):
        step(loop, answers)
    (seq,) = loop.scheduler.running
    assert seq.in_flight
    assert not any(clock.passes)  # it has not even read the prompt
    loop.runner.planner._probe_budget = 1.0
    while loop.busy:
        step(loop, answers)
    assert answers[short.rid].last.speculation.proposed > 0
