"""The size checks: they hold in real use, and they name what is wrong when they trip."""

import pytest

from tercel.core.errors import InvariantError
from tercel.core.step import ROOT, Span, Step
from tercel.drafting.shape import DraftBuffer, DraftShape
from tests.support.fake import fake_engine
from tests.support.running import accepted, request, run

WIDE = {"speculative_adaptive": False, "speculative_eagle_topk": 4, "speculative_num_draft_tokens": 32}


def requests(count, length):
    return [request([rid + 1, 2, 3], rid, max_new_tokens=length, ignore_eos=True) for rid in range(count)]


@pytest.mark.parametrize("algorithm", ["EAGLE", "STANDALONE"])
def test_draft_buffers_hold_the_widest_round(algorithm):
    assert accepted(run(fake_engine(algorithm, max_running_requests=3, **WIDE), requests(3, 30))) > 0


def test_the_lease_after_a_retraction_covers_the_trees():
    loop = fake_engine("EAGLE", tokens=96, page_size=4, schedule_conservativeness=0.0, **WIDE)
    answers = run(loop, requests(6, 60))
    assert loop.load().retractions > 0
    assert accepted(answers) > 0
    assert answers == run(fake_engine(), requests(6, 60))


def test_an_overfull_buffer_names_itself_the_need_and_the_capacity():
    buffer = DraftBuffer("states", DraftShape(requests=2, passes=3, width=2, nodes=7, depth=3))
    buffer.fill(1, 4, [1, 2])
    with pytest.raises(InvariantError, match=r"'states' needs 2 x 7 entries, but its capacity is 2 x 6"):
        buffer.fill(1, 4, [1, 2, 3])
    with pytest.raises(InvariantError, match="needs 3 x 1"):
        buffer.fill(2, 0, [1])


def test_a_step_cannot_write_past_its_lease_even_inside_a_page():
    with pytest.raises(InvariantError, match="covers 6 KV slots, but the step needs 7"):
        Span(page_tables=[[0]], leased=6, start=4, run=1, tokens=[1, 2, 3], parents=[ROOT, 0])


def test_a_row_cannot_look_at_a_page_that_has_left_its_window():
    loop = fake_engine(windows=(4,), page_size=2)
    loop.add(request(range(1, 11), max_new_tokens=5, ignore_eos=True))
    loop.step()
    (seq,) = loop.scheduler.running
    with pytest.raises(InvariantError, match="a row at 5 sees position 2, whose page has left the window"):
        loop.runner.target.forward(Step([seq.span(5, 1, [1])], []))
