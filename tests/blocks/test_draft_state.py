"""However a request's context got there, its answer is plain decoding's, and the drafter's claims are the same."""

import contextlib
from dataclasses import dataclass

import pytest

from tercel.core.errors import RequestError
from tercel.sampling.sampler import Sampler
from tests.blocks.engines import PROMPT, engine, watch_opinions
from tests.blocks.oracles import SLIDING, SpecForge, dflash2
from tests.disaggregation.pair import handed_off, serve, settle
from tests.support.running import request, run, start


def ask(rid="r", prompt=PROMPT):
    return request(prompt, rid, max_new_tokens=20, temperature=0.7, sampling_seed=5)


@dataclass
class Pair:
    target: object
    draft: object
    answer: object = None
    opinions: object = None

    def engine(self, **flags):
        """It verifies chains, whose nodes do not depend on what the calibration has seen."""
        chains = {"speculative_eagle_topk": 1, "speculative_draft_model_quantization": "int8", "page_size": 4}
        return engine(self.target, self.draft, **chains | flags)

    def check(self, answer, opinions):
        assert answer == self.answer
        compared = [opinion == self.opinions[node] for node, opinion in opinions if node in self.opinions]
        assert len(compared) > 10
        assert all(compared)
        last_round, _, _ = list(self.opinions)[-1]
        assert any(text == last_round for (text, _, _), _ in opinions)


@pytest.fixture(scope="module", params=["DSpark", "DFlash 2 on a hybrid"])
def pair(request, dense, hybrid, tmp_path_factory):
    target = dense if request.param == "DSpark" else hybrid
    oracle = SpecForge(dense.model, SLIDING, markov_rank=8) if target is dense else dflash2(hybrid.model)
    pair = Pair(target.folder, oracle.save(tmp_path_factory.mktemp("draft")))
    (pair.answer,) = run(start(target.folder, speculative_algorithm="NONE", threads=1), [ask()])
    with pytest.MonkeyPatch.context() as monkeypatch:
        opinions = watch_opinions(monkeypatch)
        run(pair.engine(disable_radix_cache=True), [ask()])
    pair.opinions = dict(opinions)
    return pair


@pytest.mark.parametrize("chunk", [1, 7])
def test_chunked_prefill(pair, opinions, chunk):
    pair.check(*run(pair.engine(chunked_prefill_size=chunk), [ask()]), opinions)


@pytest.mark.parametrize(("page_size", "cached"), [(1, 36), (5, 35), (16, 32)])
def test_a_prefix_hit_has_unigram_keys(pair, opinions, page_size, cached):
    loop = pair.engine(page_size=page_size)
    run(loop, [ask(prompt=[*PROMPT[:-1], 0])])
    (answer,) = run(loop, [ask()])
    assert answer.last.cached_tokens == cached
    pair.check(answer, opinions)


def test_a_hit_in_an_earlier_reply_finds_no_masks(pair, opinions):
    """The earlier request's blocks were written to the slots that its reply then took."""
    loop = pair.engine()
    run(loop, [ask()])
    longer = ask(prompt=PROMPT + pair.answer.tokens)
    opinions.clear()
    (warm,) = run(loop, [longer])
    warm_opinions = dict(opinions)
    opinions.clear()
    assert run(pair.engine(), [longer]) == [warm]
    assert warm.last.cached_tokens > len(PROMPT) + 12
    assert [opinion for _, opinion in opinions[:4]] == list(warm_opinions.values())[:4]


def test_a_batch_and_a_retraction(pair, opinions):
    loop = pair.engine(max_total_tokens=136, schedule_conservativeness=0.0)
    answers = run(loop, [ask("a", PROMPT[::-1]), ask("b", [*PROMPT[:9], 1]), ask("c", [7]), ask()])
    assert answers[-1].last.retractions > 0
    pair.check(answers[-1], opinions)


def test_a_request_that_fails_in_a_drafted_step_harms_no_other(pair, opinions, monkeypatch):
    prepare = Sampler.prepare

    def failing(sampler, logits, row, position):
        if position == 2:
            raise RequestError("no token")
        return prepare(sampler, logits, row, position)

    monkeypatch.setattr(Sampler, "prepare", failing)
    failed, answer = run(pair.engine(), [ask("a", [7]), ask()])
    assert len(failed.tokens) == 1
    pair.check(answer, opinions)


def test_the_prompt_cache_on_disk(pair, opinions, tmp_path):
    for from_disk in (0, 36):
        with contextlib.closing(pair.engine(prompt_cache_dir=tmp_path / "cache")) as loop:
            (answer,) = run(loop, [ask()])
        assert answer.last.disk_tokens == from_disk
        pair.check(answer, opinions)
        opinions.clear()


def test_disaggregation(pair, opinions):
    with (
        contextlib.closing(pair.engine(disaggregation_mode="prefill")) as prefill,
        contextlib.closing(pair.engine(disaggregation_mode="decode")) as decode,
    ):
        answer = serve(decode, handed_off(prefill, ask()))
        settle(prefill, decode)
    assert answer.last.transferred_tokens == 36
    pair.check(answer, opinions)
