import math

import numpy as np
import pytest
from scipy import special, stats

from tercel.backends.base import Draw
from tercel.backends.noise import gumbel_noise
from tercel.core.errors import InvariantError

FILTERS = [(-1, 1.0, 0.0), (5, 1.0, 0.0), (-1, 0.7, 0.0), (-1, 1.0, 0.1), (20, 0.9, 0.02), (1, 1.0, 0.0), (-1, 1e-9, 0)]


def sample(backend, logits, *settings):
    return backend.sample(logits[None], [Draw(0, *settings)])[0]


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_sample_matches_the_twin(cpu, twin, normal, filters):
    for key in range(150):
        logits = np.round(2 * normal(1 + 7 * key), 1)  # with ties
        logits[1::3] = -np.inf
        arguments = (logits, [0.0, 0.3, 1.0, 4.0][key % 4], *filters, key * 0x9E3779B97F4A7C15 % 2**64)
        assert sample(cpu, *arguments) == sample(twin, *arguments)


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), FILTERS[:5])
def test_samples_fit_the_filtered_softmax(cpu, normal, top_k, top_p, min_p):
    logits = normal(37)
    draws = 20_000
    p = special.softmax(logits.astype(np.float64) / 0.8)
    above = p[None, :] > p[:, None]
    allowed = (above @ p < top_p) & (p >= min_p * p.max()) & (above.sum(1) < (top_k if top_k > 0 else 37))
    counts = np.bincount([sample(cpu, logits, 0.8, top_k, top_p, min_p, key) for key in range(draws)], minlength=37)
    assert not counts[~allowed].any()
    assert stats.chisquare(counts[allowed], draws * p[allowed] / p[allowed].sum()).pvalue > 1e-3


def test_a_long_tail_gets_its_share(cpu):
    logits = np.zeros(20_001, np.float32)
    logits[0] = math.log(20_000)
    hits = sum(sample(cpu, logits, 1.0, -1, 1.0, 0.0, key) > 0 for key in range(2000))
    assert stats.binomtest(hits, 2000, 0.5).pvalue > 1e-3


def test_noise_is_gumbel_and_unrelated_between_neighbouring_keys_and_tokens():
    noise = np.stack([gumbel_noise(key, np.arange(50_000, dtype=np.int32)) for key in (0, 1, 2, 2**32, 2**63)])
    assert stats.kstest(noise.ravel(), "gumbel_r").pvalue > 1e-3
    assert np.abs(np.corrcoef([*noise[:, 1:], noise[0, :-1]]) - np.eye(6)).max() < 0.02


@pytest.mark.parametrize("temperature", [1e-44, 1e38])
def test_extreme_temperatures_never_pick_a_masked_token(cpu, temperature):
    logits = np.array([-np.inf, 1, -np.inf, 2], np.float32)
    tokens = {sample(cpu, logits, temperature, 3, 0.99, 0.0, key) for key in range(50)}
    assert tokens == ({3} if temperature < 1 else {1, 3})


@pytest.mark.parametrize("index", [0, 70, 98])
@pytest.mark.parametrize(("rest", "value"), [(0, np.nan), (0, np.inf), (-np.inf, -np.inf)])
def test_broken_logits_give_no_token(cpu, twin, rest, value, index):
    logits = np.full(99, rest, np.float32)
    logits[index] = value
    for backend in (cpu, twin):
        assert sample(backend, logits, 0.0, -1, 1.0, 0.0, 0) == sample(backend, logits, 1.0, -1, 0.5, 0.0, 0) == -1
        assert backend.top_logprobs(logits, 1.0, 3)[1] == []
        assert backend.rank_drafts(logits[None], 3, [1.0], [0], 1.0) == ([[]], [[]])


@pytest.mark.parametrize(("size", "k"), [(1, 0), (5, 9), (1001, 900), (49152, 20)])
def test_top_logprobs_match_the_twin(cpu, twin, normal, size, k):
    logits = np.round(3 * normal(size), 1)
    logits[1::4] = -np.inf
    (total, best), (expected_total, expected) = (b.top_logprobs(logits, 0.7, k) for b in (cpu, twin))
    assert best == expected
    assert total == pytest.approx(expected_total, abs=1e-5)


@pytest.mark.parametrize("reduced", [False, True])
def test_ranked_drafts_match_the_twin(cpu, twin, normal, reduced):
    ids = np.random.default_rng(0).permutation(5000)[:1003].astype(np.int32) if reduced else None
    arguments = (np.round(normal(3, 1003), 1), 8, [0.0, 0.8, 2.0], [1, 2**64 - 1, 7], 1.5, ids)
    tokens, probabilities = cpu.rank_drafts(*arguments)
    expected = twin.rank_drafts(*arguments)
    assert tokens == expected[0]
    np.testing.assert_allclose(probabilities, expected[1], rtol=1e-4)
    assert cpu.rank_drafts(normal(0, 9), 8, [], [], 1.0) == ([], [])


def test_the_best_draft_is_the_sample_of_the_same_logits(cpu, normal):
    logits = normal(50, 3000)
    tokens, _ = cpu.rank_drafts(logits, 1, [0.9] * 50, range(50), 1.0)
    assert tokens == [[sample(cpu, row, 0.9, -1, 1.0, 0.0, key)] for key, row in enumerate(logits)]


def test_wrong_arguments_raise(cpu, normal):
    for call in [
        lambda: sample(cpu, normal(0), 1.0, -1, 1.0, 0.0, 0),
        lambda: sample(cpu, normal(5), math.nan, -1, 1.0, 0.0, 0),
        lambda: cpu.sample(normal(2, 5), [Draw(2, 1.0, -1, 1.0, 0.0, 0)]),
        lambda: cpu.top_logprobs(normal(5), 0.0, 1),
        lambda: cpu.top_logprobs(normal(5), 1.0, -1),
        lambda: cpu.rank_drafts(normal(2, 5), 1, [0.0], [0, 0], 1.0),
        lambda: cpu.rank_drafts(normal(2, 5), 1, [0.0], [0], 1.0),
        lambda: cpu.rank_drafts(normal(1, 5), 1, [0.0], [0], 1.0, np.arange(4, dtype=np.int32)),
    ]:
        with pytest.raises(InvariantError):
            call()
