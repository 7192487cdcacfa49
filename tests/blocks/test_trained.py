"""A tiny DSpark, trained in SpecForge's code for a hybrid: its drafts are accepted, and the planner prices them."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cross_entropy

from tercel.drafting.lookup import LookupDrafter
from tercel.drafting.recycling import RecyclingDrafter
from tercel.models.causal_lm import CausalLM
from tercel.models.dflash.model import DFlashModel
from tercel.runner import eager
from tests.blocks.engines import engine
from tests.blocks.oracles import BLOCK, SpecForge
from tests.support.hybrid import synthetic_text, trained_hybrid
from tests.support.running import accepted, request, run, start

PROMPT_LENGTH = 6


def requests(seeds, length=24, **sampling):
    return [request(synthetic_text(seed, PROMPT_LENGTH), seed, max_new_tokens=length, **sampling) for seed in seeds]


def plain(entries):
    return run(start(trained_hybrid().folder, speculative_algorithm="NONE", threads=1), entries)


@pytest.fixture(scope="module")
def drafts(tmp_path_factory):
    """The same drafter, before and after it learns from the target's answers, and then sure of wrong tokens."""
    oracle = SpecForge(trained_hybrid().model, {"num_hidden_layers": 1}, markov_rank=8, target_layer_ids=[0, 2])
    untrained = oracle.save(tmp_path_factory.mktemp("untrained"))
    entries = requests(range(100, 132), length=16)
    texts = torch.tensor([entry.prompt + answer.tokens for entry, answer in zip(entries, plain(entries), strict=True)])
    features = oracle.features(texts, oracle.layer_inputs)
    optimizer = torch.optim.Adam(oracle.model.parameters(), lr=0.02)
    for step in range(80):
        anchor = PROMPT_LENGTH + step % 10
        hidden = oracle.hidden(features[:, :anchor], texts[:, anchor])
        logits = oracle.logits(hidden[:, None], texts[:, None, anchor : anchor + BLOCK])[:, 0]
        optimizer.zero_grad()
        cross_entropy(logits.mT, texts[:, anchor + 1 : anchor + 1 + BLOCK]).backward()
        optimizer.step()
    trained = oracle.save(tmp_path_factory.mktemp("trained"))
    oracle.model.norm.weight.data *= -1
    oracle.model.markov_head.markov_w2.weight.data *= -1
    return SimpleNamespace(untrained=untrained, trained=trained, wrong=oracle.save(tmp_path_factory.mktemp("wrong")))


def accepted_share(draft, entries, **flags):
    """The share of the answers' tokens that were drafts, with no lookup beside the drafter."""
    answers = run(engine(trained_hybrid().folder, draft, **flags), entries)
    assert answers == plain(entries)
    return accepted(answers) / sum(len(answer.tokens) for answer in answers)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_drafts_are_accepted(drafts, quantization):
    flags = {"speculative_draft_model_quantization": quantization}
    assert accepted_share(drafts.trained, requests(range(6)), **flags) > 0.5
    assert accepted_share(drafts.untrained, requests(range(6)), **flags) < 0.1


def test_a_tree_beats_a_chain_at_a_temperature(drafts):
    entries = requests(range(8), temperature=0.8, sampling_seed=3)
    chain = accepted_share(drafts.trained, entries, speculative_eagle_topk=1)
    assert accepted_share(drafts.trained, entries, speculative_num_draft_tokens=24) > chain > 0.3


def test_it_shares_a_tree_with_lookup(drafts, opinions):
    entry = requests([0])[0]
    entry.prediction = plain([entry])[0].tokens
    loop = engine(trained_hybrid().folder, drafts.untrained)
    loop.runner.speculator.drafters = [LookupDrafter(), *loop.runner.speculator.drafters]
    answers = run(loop, [entry])
    assert answers == plain([entry])
    assert accepted(answers) > 8
    for depth in (1, 2):  # the block read on from lookup's nodes
        parents = [(len(text) + depth - 1, token) for (text, level, token), _ in opinions if level == depth]
        assert set(parents) & set(enumerate(entry.prompt + entry.prediction))


@pytest.fixture
def speedup(monkeypatch):
    """Against plain decoding, on a clock that only passes advance. The target's rows are free up to 8."""
    clock = SimpleNamespace(now=0.0, block=0.0)

    def charging(method, cost):
        def charged(model, rows, batches):
            clock.now += cost(rows)
            return method(model, rows, batches)

        return charged

    monkeypatch.setattr(eager, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(CausalLM, "forward", charging(CausalLM.forward, lambda step: max(step.rows / 8, 1.0)))
    blocks = charging(DFlashModel.predict, lambda tokens: clock.block * max(len(tokens) / 8, 1.0))
    monkeypatch.setattr(DFlashModel, "predict", blocks)
    monkeypatch.setattr(RecyclingDrafter, "propose", lambda drafter, round_: None)  # it would hide the block's part

    def seconds(loop, entries):
        started = clock.now
        run(loop, entries)
        return clock.now - started

    def speedup(draft, block_cost, running, count=4, length=100):
        clock.block = block_cost
        target = trained_hybrid().folder
        entries = requests(range(count * running), length)
        without = start(target, speculative_algorithm="NONE", threads=1, max_running_requests=running)
        drafting = engine(target, draft, speculative_adaptive=True, max_running_requests=running)
        return seconds(without, entries) / seconds(drafting, entries)

    return speedup


def test_a_good_drafter_pays(drafts, speedup):
    assert speedup(drafts.trained, 0.25, running=1, count=12, length=16) > 1.7


@pytest.mark.parametrize("running", [1, 4])
@pytest.mark.parametrize(("kind", "block_cost"), [("untrained", 0.25), ("trained", 8.0)])
def test_a_useless_or_costly_drafter_stays_idle(drafts, speedup, kind, block_cost, running):
    assert speedup(getattr(drafts, kind), block_cost, running) > 0.97


@pytest.mark.parametrize("block_cost", [0.25, 0.6])
def test_a_drafter_that_is_sure_and_wrong_costs_a_fresh_server_little(drafts, speedup, block_cost):
    assert speedup(drafts.wrong, block_cost, running=1, count=2) > 0.98
