"""The sampling kernels against the host's `Sampler` over the `torch` backend."""

import numpy as np
import pytest
import torch

from tercel.backends.base import Draw
from tercel.backends.cuda import sampling
from tercel.backends.cuda.device import upload_ints
from tercel.backends.cuda.inputs import Record
from tercel.backends.torch import TorchBackend
from tercel.core.errors import RequestError
from tercel.core.request import LogprobOptions
from tercel.runner.graph.logprobs import Logprobs
from tercel.runner.graph.packing import InputBuffer
from tercel.sampling.logprobs import describe
from tercel.sampling.noise import noise_key

VOCAB = 4500  # three chunks, and two sweeps
SEED = 0xFEDCBA9876543210


def inputs_of(device, settings):
    inputs = InputBuffer(len(settings))
    buffer = torch.zeros(4096, dtype=torch.int32, device=device.place)
    for choice, fields in enumerate(settings):
        inputs.add(Record(0, seed_low=SEED & 0xFFFFFFFF, seed_high=SEED >> 32, choice=choice, **fields))
    inputs.upload(device, buffer)
    return buffer


def test_sampling(device, normal):
    filters = [{}, {"top_k": 1}, {"top_k": 40}, {"top_p": 0.1}, {"min_p": 0.3}, {"top_k": 900, "top_p": 0.5}]
    settings = [{"temperature": heat, **chosen} for heat in (0.5, 3.0) for chosen in filters] + [{}] * 5
    logits = (2 * normal(len(settings), VOCAB)).round(1)  # with ties
    logits[:, 2048:4096][::3] = -np.inf
    logits[-4, 4400] = np.nan
    logits[-3, 7] = np.inf
    logits[-2] = -np.inf
    positions = [*range(70_000, 70_000 + len(settings) - 1), -1]
    given = device.upload(logits)
    roots = upload_ints(device, [[-1]] * len(settings))
    adjustments = sampling.Adjustments(roots, given, roots.to(torch.int8))
    inputs = inputs_of(device, settings)
    out = torch.empty_like(given)
    found = sampling.sample(given, inputs, roots, roots, upload_ints(device, positions), adjustments, out).tolist()

    twin = TorchBackend(1)
    expected = []
    for choice, (row, fields) in enumerate(zip(logits[:-1], settings, strict=False)):
        record = Record(**fields)
        key = noise_key(SEED, choice, positions[choice] + 1)
        expected += twin.sample(row[None], [Draw(0, record.temperature, record.top_k, record.top_p, record.min_p, key)])
    assert found == [*expected, -1]
    assert expected[-3:] == [-1] * 3


def test_drafts_are_ranked_under_the_targets_noise(device, normal):
    logits = normal(4, VOCAB)
    ids = np.arange(VOCAB, dtype=np.int32) * 3
    noise = sampling.Noise(inputs_of(device, [{"temperature": 0.75}, {}]), upload_ints(device, [10, 20]), distance=2)
    found = sampling.best_columns(device.upload(logits), 3, 16, 1.5, noise, device.upload(ids))
    keys = [noise_key(SEED, 0, 12)] * 2 + [0, 0]
    tokens, probabilities = TorchBackend(1).rank_drafts(logits, 3, [0.75, 0.75, 0, 0], keys, 1.5, ids)
    assert (found.columns * 3).tolist() == tokens
    np.testing.assert_allclose(found.logprobs.exp().cpu(), probabilities, rtol=1e-3)


def test_logprobs(device, normal):
    logits = normal(4, VOCAB).round(1)
    tokens = [5, 4499, 9, 0]
    temperatures = [1.0, 0.25, 1.0, 1.0]
    logits[1, 3:4499] = -np.inf
    logits[3, 2500] = np.nan
    options = [LogprobOptions(4, [7, 4000]), LogprobOptions(6, [100]), LogprobOptions(), LogprobOptions()]
    found = Logprobs(device, device.upload(logits), upload_ints(device, tokens), options, temperatures)
    for row in range(3):
        ours = found.entry(row, tokens[row])
        theirs = describe(TorchBackend(1), logits[row], tokens[row], options[row], temperatures[row])
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)
        np.testing.assert_allclose(ours.top + ours.requested, theirs.top + theirs.requested, atol=1e-5)
    with pytest.raises(RequestError, match="not finite"):
        found.entry(3, 0)
