"""A wrong draft never changes the answer, so these tests read the draft's own logits, on the real kernels."""

import random

import numpy as np
import pytest

from tercel.core.step import Step
from tests.support.heads import write_head
from tests.support.running import request, run, span_in, start, watch_drafts
from tests.support.tiny import write_model

PROMPT = random.Random(0).choices(range(96), k=65)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("target"), num_hidden_layers=6)


@pytest.fixture(scope="module", params=["EAGLE", "EAGLE3", "STANDALONE"])
def draft(request, target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("draft")
    return write_model(folder, seed=1) if request.param == "STANDALONE" else write_head(folder, target, request.param)


def engine(target, draft, **flags):
    loop = start(target, speculative_draft_model_path=str(draft), speculative_adaptive=False, threads=1, **flags)
    loop.drafter = loop.runner.speculator.drafters[-1]
    loop.seen = []
    watch_drafts(loop.drafter, lambda text, logits: loop.seen.append((text, logits)))
    return loop


def ask(rid="r", prompt=PROMPT):
    return request(prompt, rid, max_new_tokens=40)


def assert_same_draft(loop, reference):
    """Compare the first level of each round. Which deeper nodes are expanded depends on the past."""
    answer = reference.answer
    roots = {(*PROMPT, *answer.tokens[:count]) for count in range(1, len(answer.tokens))}
    expected = {text: logits for text, logits in reference.roots if text in roots}
    compared = [np.array_equal(logits, expected[text]) for text, logits in loop.seen if text in expected]
    assert len(compared) > 15
    assert all(compared)


@pytest.fixture(scope="module")
def reference(target, draft):
    loop = engine(target, draft, speculative_num_steps=1)
    (loop.answer,) = run(loop, [ask()])
    loop.roots = loop.seen
    return loop


def one_level(target, draft, **flags):
    return engine(target, draft, speculative_num_steps=1, **flags)


@pytest.mark.parametrize("chunk", [1, 7, 16, 64])
def test_draft_logits_do_not_depend_on_chunking(target, draft, reference, chunk):
    loop = one_level(target, draft, chunked_prefill_size=chunk)
    run(loop, [ask()])
    assert_same_draft(loop, reference)


@pytest.mark.parametrize("page_size", [1, 5, 16])
@pytest.mark.parametrize("shared", [32, 33, 65])
def test_draft_logits_are_the_same_cold_and_warm(target, draft, reference, page_size, shared):
    loop = one_level(target, draft, page_size=page_size)
    run(loop, [ask(prompt=[*PROMPT[:shared], 95, 95])])
    (answer,) = run(loop, [ask()])
    assert answer.last.cached_tokens >= 16
    assert_same_draft(loop, reference)


def test_draft_logits_are_the_same_in_a_batch_and_after_retraction(target, draft, reference):
    loop = one_level(target, draft, max_total_tokens=208, schedule_conservativeness=0.0)
    answers = run(loop, [ask("a", PROMPT[::-1]), ask("b", [*PROMPT[:20], 1]), ask("c", [7]), ask()])
    assert answers[-1].last.retractions > 0
    assert_same_draft(loop, reference)


def test_a_repeated_prompt_reports_the_cached_tokens_of_its_key_scheme(target, draft):
    loop = engine(target, draft)
    run(loop, [ask()])
    expected = 64 if loop.info.config.speculative_algorithm == "STANDALONE" else 48
    assert run(loop, [ask()])[0].last.cached_tokens == expected


def test_tree_passes_see_what_a_plain_pass_would(target, draft):
    loop = engine(target, draft, speculative_num_steps=4, speculative_eagle_topk=3)
    (answer,) = run(loop, [request(PROMPT, max_new_tokens=2 + 4)])
    known = (*PROMPT, answer.tokens[0])
    first_round = loop.seen[: 1 + 3 * 3]
    assert max(len(text) for text, _ in first_round) >= len(known) + 2
    for text, logits in first_round:
        assert np.array_equal(logits, left_to_right(loop, text, len(known)))


def left_to_right(loop, text, known):
    """The draft's logits after `text`, from causal passes alone. A head has true states for the first tokens."""
    draft = loop.drafter.executor
    model = draft.model

    def step(start, tokens, **options):
        span = span_in(draft, start, len(tokens), tokens)
        return Step([span], [len(tokens) - 1], **options)

    if not loop.drafter.needs.taps:
        return model.logits(draft.forward(step(0, text)).hidden)[0]
    features = loop.runner.target.forward(step(0, text[: known - 1], taps=model.taps)).features
    state = draft.forward(step(0, text[1:known], features=model.fuse(features))).hidden
    for index in range(known, len(text)):
        state = draft.forward(step(index - 1, [text[index]], features=state)).hidden
    return model.logits(state)[0]
