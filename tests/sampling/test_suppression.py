"""A model's generation_config.json: `suppress_tokens`, and settings that cannot be used."""

import json

import pytest
import torch
from tokenizers import Tokenizer, decoders
from transformers import AutoModelForCausalLM

from tercel.core.errors import LoadError
from tercel.core.output import LOWEST_LOGPROB
from tercel.core.request import GrammarSpec
from tercel.loader.generation import read_generation_defaults
from tests.support.running import accepted, request, run, start
from tests.support.tiny import write_model

SUPPRESSED = list(range(0, 96, 2))  # a, c, e and so on


def write(folder, **generation):
    write_model(folder, eos_token_id=95)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("model"), suppress_tokens=[*SUPPRESSED, 1000])


@pytest.fixture(scope="module")
def plain(folder):
    return start(folder, speculative_algorithm="NONE")


def test_tokens_and_logprobs_are_those_of_transformers(folder, plain):
    (answer,) = run(plain, [request([1, 2], max_new_tokens=8, top=96, ignore_eos=True)])
    model = AutoModelForCausalLM.from_pretrained(folder)
    expected = model.generate(
        torch.tensor([[1, 2]]), max_new_tokens=8, output_scores=True, return_dict_in_generate=True
    )
    assert answer.tokens == expected.sequences[0, 2:].tolist()
    for entry, scores in zip(answer.logprobs, expected.scores, strict=True):
        assert entry.logprob == pytest.approx(scores[0].log_softmax(0)[entry.token].item(), abs=0.01)
        assert {token for token, logprob in entry.top if logprob > LOWEST_LOGPROB}.isdisjoint(SUPPRESSED)


def test_no_draft_bias_or_grammar_brings_a_token_back(folder, plain):
    asked = [
        request([1, 2], "sampled", max_new_tokens=30, temperature=1.0, sampling_seed=1, ignore_eos=True),
        request([1, 2], "biased", max_new_tokens=5, logit_bias={4: 100.0}),
        request([1, 2], "constrained", max_new_tokens=9, grammar=GrammarSpec("regex", "[abc]{6}")),
        request([1, 2], "impossible", max_new_tokens=9, grammar=GrammarSpec("regex", "ba")),
    ]
    answers = run(start(folder, speculative_draft_model_path=str(folder), speculative_adaptive=False), asked)
    assert answers == run(plain, asked)
    assert accepted(answers) > 0
    assert all(set(answer.tokens).isdisjoint(SUPPRESSED) for answer in answers)
    assert (answers[2].text, answers[3].finish.reason) == ("bbbbbb", "error")


def test_values_of_the_wrong_type_are_left_out_and_named(tmp_path, caplog):
    generation = {"eos_token_id": [1, "2", None], "temperature": "0.6", "top_p": float("nan"), "top_k": 20}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    (tmp_path / "config.json").write_text("{}")
    assert read_generation_defaults(tmp_path) == ([1], {"top_k": 20})
    assert "temperature, top_p, eos_token_id '2'" in caplog.text


def test_settings_that_cannot_be_honoured_are_named(tmp_path, caplog):
    with pytest.raises(LoadError, match=r"suppress_tokens in .* must be a list of token ids"):
        start(write(tmp_path, suppress_tokens=["<image>"], bad_words_ids=[[1, 2]]))
    assert "not applied: bad_words_ids" in caplog.text
