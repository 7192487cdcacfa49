import numpy as np
import pytest
from scipy import special, stats

from tercel.backends.cpu import CpuBackend
from tercel.core.errors import RequestError
from tercel.core.request import SamplingParams
from tercel.sampling.sampler import Sampler
from tests.support.fake import EOS, fake_engine, logits_of, state_of
from tests.support.running import accepted, request, run

LOGITS = np.array([2.0, 1.0, -1.0, 0.5], np.float32)


def sampler(original=False, **sampling):
    return Sampler(CpuBackend(1), request([0], top=4, **sampling), 0, [0], original)


def pick(picker, row, position):
    logits = np.array([row], np.float32)
    (token,) = CpuBackend(1).sample(logits, [picker.prepare(logits, 0, position)])
    return token, picker.accept(logits[0], token)


def logprobs(entry):
    return [logprob for _, logprob in sorted(entry.top)]


def test_speculated_pairs_of_tokens_follow_the_softmax():
    prompt = [1, 2, 3]
    count = 4000
    loop = fake_engine("STANDALONE", speculative_adaptive=False, speculative_num_steps=1, habit=0.0)
    options = {"max_new_tokens": 3, "temperature": 1.5, "ignore_eos": True}
    answers = run(loop, [request(prompt, seed, sampling_seed=seed, **options) for seed in range(count)])
    assert accepted(answers) > count / 2

    def softmax(tokens):
        return special.softmax(logits_of(state_of(tokens), habit=0.0)[0].astype(np.float64) / 1.5)

    expected = count * np.array([p * softmax([*prompt, first]) for first, p in enumerate(softmax(prompt))])
    observed = np.zeros_like(expected)
    for answer in answers:
        observed[answer.tokens[0], answer.tokens[1]] += 1
    common = expected >= 5
    observed = np.append(observed[common], observed[~common].sum())
    expected = np.append(expected[common], expected[~common].sum())
    assert stats.chisquare(observed, expected).pvalue > 0.001


def test_penalties_count_the_output_and_bias_is_added():
    picker = sampler(frequency_penalty=0.25, presence_penalty=0.5, repetition_penalty=2.0, logit_bias={3: -1.0})
    for position, token in enumerate([0, 0, 2], 1):
        assert pick(picker, np.where(np.arange(4) == token, 99, 0), position)[0] == token
    token, entry = pick(picker, LOGITS, 4)
    assert token == 1
    assert logprobs(entry) == pytest.approx(special.log_softmax([2 / 2 - 1.0, 1.0, -1 * 2 - 0.75, -0.5]), abs=1e-5)


def test_logprobs_come_after_temperature_and_before_filters_unless_raw_ones_are_asked_for():
    _, scaled = pick(sampler(temperature=0.5, top_k=1), LOGITS, 1)
    _, raw = pick(sampler(original=True, temperature=0.5, logit_bias={1: 5.0}), LOGITS, 1)
    assert logprobs(scaled) == pytest.approx(special.log_softmax(LOGITS / 0.5), abs=1e-5)
    assert logprobs(raw) == pytest.approx(special.log_softmax(LOGITS), abs=1e-5)


def test_min_tokens_holds_back_the_end_and_ignore_eos_runs_past_it():
    eager = {"logit_bias": {EOS: 50.0}, "max_new_tokens": 9}
    short, held, ignored = run(
        fake_engine("EAGLE"),
        [
            request([1], 0, **eager),
            request([1], 1, min_new_tokens=4, **eager),
            request([1], 2, ignore_eos=True, **eager),
        ],
    )
    assert (short.tokens, short.text, short.finish.matched) == ([EOS], "", EOS)
    assert held.tokens.index(EOS) == 4
    assert (ignored.tokens, ignored.finish.reason) == ([EOS] * 9, "length")


def test_broken_logits_fail_their_own_request_only():
    loop = fake_engine("EAGLE")
    real = loop.runner.target.model.logits
    poisoned = state_of([4, 4])
    loop.runner.target.model.logits = lambda hidden: np.where(hidden == poisoned, np.float32("nan"), real(hidden))
    broken, healthy = run(loop, [request([4, 4], 0), request([1, 2], 1)])
    assert broken.finish.reason == "error"
    assert "not finite" in broken.finish.message
    assert healthy == run(fake_engine(), [request([1, 2], 1)])[0]


@pytest.mark.parametrize(
    "values",
    [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 0}, {"top_k": 0}, {"max_new_tokens": -1}],
)
def test_values_out_of_range_are_named(values):
    with pytest.raises(RequestError, match=next(iter(values))):
        SamplingParams(**values)
