"""`--load-format dummy`: every family runs on made-up weights, and is counted as its real checkpoint is."""

import functools

import numpy as np
import pytest

from tercel.backends import create_backend
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.loader import matrices, placement
from tercel.loader.placement import Placement
from tercel.loader.target import TargetSource
from tests.models.cases import write_case
from tests.mtp.checkpoints import GEMMA_EXPERTS, write_pair
from tests.support.hybrid import write_hybrid
from tests.support.running import request, run, start
from tests.support.tiny import edit_config, write_model

# How each model is written, and the drafter that it gets by default.
CASES = {
    "llama": (lambda folder: write_model(folder, attention_bias=True, tie_word_embeddings=True), "NGRAM"),
    "granitemoe": (lambda folder: write_model(folder, "granitemoe"), "NGRAM"),
    "deepseek": (lambda folder: write_pair(folder, "deepseek_v3").folder, "NEXTN"),
    "glm": (lambda folder: write_pair(folder, "glm4_moe").folder, "NEXTN"),
    "gemma": (lambda folder: write_pair(folder, "gemma4_text").folder, "NGRAM"),
    "gemma-experts": (lambda folder: write_pair(folder, "gemma4_text", **GEMMA_EXPERTS).folder, "NGRAM"),
    "qwen3_5": (lambda folder: write_hybrid(folder).folder, "NEXTN"),
    "qwen3_5-no-mtp": (lambda folder: write_hybrid(folder, mtp=False, mtp_num_hidden_layers=0).folder, "NGRAM"),
    "qwen3_5_moe": (lambda folder: write_hybrid(folder, moe=True, wrapped=True).folder, "NEXTN"),
    "gpt-oss": (lambda folder: write_case(folder, "gpt-oss"), "NGRAM"),
    "gemma3": (lambda folder: write_case(folder, "gemma3-vision"), "NGRAM"),
    "phi": (lambda folder: write_case(folder, "phi4-mini"), "NGRAM"),
    "granite": (lambda folder: write_case(folder, "granite"), "NGRAM"),
}
DUMMY = {"load_format": "dummy", "threads": 1, "speculative_adaptive": False}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda case: CASES[case][0](tmp_path_factory.mktemp(case)))


def shapes(checkpoint):
    return checkpoint and {name: tensor.shape for name, tensor in checkpoint.tensors.items()}


@pytest.mark.parametrize("case", CASES)
def test_the_tensors_and_their_memory_are_those_of_the_real_checkpoint(folders, case):
    where = Placement(create_backend("cpu", 1))
    real, dummy = (
        TargetSource(EngineConfig(str(folders(case)), load_format=kind, dtype="bfloat16"), where, progress=False)
        for kind in ("auto", "dummy")
    )
    assert shapes(dummy.checkpoint) == shapes(real.checkpoint)
    assert shapes(dummy.own_layer) == shapes(real.own_layer)
    assert dummy.weight_bytes == real.weight_bytes > 0


@pytest.mark.parametrize("case", CASES)
def test_logprobs_are_finite_and_depend_on_the_context(folders, case):
    loop = start(folders(case), quantization="int8", **DUMMY)
    assert loop.info.config.speculative_algorithm == CASES[case][1]
    prompts = [[first, *range(5, 10)] for first in (1, 2)]
    answers = run(loop, [request(prompt, index, max_new_tokens=8) for index, prompt in enumerate(prompts)])
    logprobs = np.array([[entry.logprob for entry in answer.logprobs] for answer in answers])
    assert ((logprobs > -np.log(96)) & (logprobs < -1)).all()  # neither uniform nor saturated
    assert logprobs[0, 0] != logprobs[1, 0]


def test_no_file_of_weights_is_read_or_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(matrices, "_WORTH_CACHING", 0)
    folder = write_model(tmp_path / "model")
    (folder / "model.safetensors").unlink()
    first, second = (start(folder, quantization="int4", **DUMMY).info.numerics_fingerprint for _ in range(2))
    assert first == second
    assert not (tmp_path / "cache").exists()


def test_a_model_that_does_not_fit_is_refused_before_it_is_made(tmp_path, monkeypatch):
    edit_config(write_model(tmp_path), vocab_size=10**7)
    monkeypatch.setattr(placement, "available_memory", lambda: 10**8)
    with pytest.raises(LoadError, match=r"too little memory: the weights need 2\.\d\d GB"):
        start(tmp_path, **DUMMY)
