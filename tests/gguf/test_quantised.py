"""Files from llama.cpp's quantiser: against llama.cpp's tokens and logprobs, and under speculation."""

import functools
import random

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from scipy.special import log_softmax

from tercel.core.step import Step
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.gguf.header import read_header
from tests.distributed.test_ranks import loads, on_one_rank, ranks, serve
from tests.gguf.models import VOCABULARY, convert, write_vocabulary
from tests.gguf.test_blocks import WITH_KERNELS
from tests.models.cases import write_case
from tests.mtp.checkpoints import TOKENS, write_pair
from tests.support import llama_cpp
from tests.support.hybrid import write_hybrid
from tests.support.running import accepted, request, run, span_in, start
from tests.support.tiny import write_model

PROMPT = TOKENS[:40]
STEPS = 12
# Both sides round activations to int8, in their own ways. Logprobs here spread over about 6.
MEAN_GAP = 0.02
_WIDE = {"hidden_size": 256, "intermediate_size": 256}  # the K types have blocks of 256
_HYBRID = _WIDE | {"head_dim": 64, "linear_value_head_dim": 64, "linear_key_head_dim": 64}
_LATENT = {
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "n_group": 1,
    "topk_group": 1,
}
_MROPE = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [3, 3, 2]}
_GPT_OSS = {"head_dim": 64, "swiglu_limit": 7.0, "swiglu_alpha": 1.702, "num_experts_per_tok": 8}
_WRITERS = {
    "llama": lambda folder: write_model(folder, head_dim=64, **_WIDE),
    "hybrid": lambda folder: write_hybrid(folder, rope_parameters=_MROPE, full_attention_interval=3, **_HYBRID).folder,
    "gpt-oss": lambda folder: write_case(folder, "gpt-oss", **_WIDE, **_GPT_OSS),
    "deepseek": lambda folder: (
        write_pair(
            folder,
            "deepseek_v3",
            **_WIDE | _LATENT,
            moe_intermediate_size=32,
            num_experts_per_tok=8,  # all, since a near tie between experts would fall either way
            scoring_func="sigmoid",
            rope_parameters={"rope_theta": 500.0},
        ).folder
    ),
}
_MIXED = {"attn_q": "q4_k", "attn_k": "q5_0", "attn_v": "q6_k", "ffn_gate": "iq4_xs", "ffn_up": "q3_k"}
# The model, the quantiser's type and flags, and types that the file must then have.
CASES = {
    **{kind: ("llama", kind, ["--pure"], {kind}) for kind in WITH_KERNELS if kind != "MXFP4"},
    "MXFP4": ("gpt-oss", "MXFP4_MOE", [], {"MXFP4"}),
    "widened": ("llama", "IQ3_S", ["--pure"], {"IQ3_S"}),
    "mixed": (
        "llama",
        "Q8_0",
        [word for name, kind in _MIXED.items() for word in ("--tensor-type", f"{name}={kind}")],
        {"Q8_0", *map(str.upper, _MIXED.values())},
    ),
    "hybrid": ("hybrid", "Q4_K_M", [], {"Q4_K", "Q6_K"}),
    "deepseek": ("deepseek", "Q8_0", [], {"Q8_0"}),
}


def calmed(folder):
    """Shrink the matrices. Wide random ones would blow any rounding up."""
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and "conv1d" not in name and "embed_tokens" not in name:
            tensors[name] = tensor * (0.3 if name == "lm_head.weight" else 0.15)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    @functools.cache
    def floats(model):
        folder = calmed(write_vocabulary(_WRITERS[model](tmp_path_factory.mktemp(model))))
        # The programs are older than the converter, and read a delta net's projections only apart.
        return convert(folder, folder / "f32.gguf", separate=True)

    @functools.cache
    def file(case):
        model, kind, flags, types = CASES[case]
        gguf = llama_cpp.quantise(floats(model), floats(model).with_name(f"{case}.gguf"), kind, *flags)
        assert types <= {tensor.type.name for tensor in read_header(gguf).tensors.values()}
        return gguf

    return file


def our_logprobs(gguf, tokens):
    target = start(gguf, speculative_algorithm="NONE", threads=1).runner.target
    step = Step([span_in(target, 0, len(tokens), tokens)], range(len(PROMPT) - 1, len(tokens) - 1))
    return log_softmax(target.model.logits(target.forward(step).hidden), axis=1)


@pytest.mark.parametrize("case", CASES)
def test_tokens_and_logprobs_are_those_of_llama_cpp(quantised, case):
    with llama_cpp.serve(quantised(case)) as server:
        tokens, theirs = server.logprobs(PROMPT, STEPS, VOCABULARY)
    ours = our_logprobs(quantised(case), PROMPT + tokens)
    assert np.abs(ours - theirs).mean() < MEAN_GAP
    assert (ours.max(axis=1) - ours[range(STEPS), tokens]).max() < 2 * MEAN_GAP  # the same token, or a near tie


def test_that_comparison_tells_one_type_from_another(quantised):
    tokens = TOKENS[: len(PROMPT) + STEPS]
    gaps = our_logprobs(quantised("Q4_0"), tokens) - our_logprobs(quantised("Q8_0"), tokens)
    assert np.abs(gaps).mean() > 2 * MEAN_GAP


@pytest.mark.parametrize("case", CASES)
def test_the_answer_is_the_same_in_a_batch_with_trees(quantised, case):
    rng = random.Random(0)
    requests = [
        request(rng.choices(range(96), k=length), rid, max_new_tokens=10, temperature=rid % 2, sampling_seed=1)
        for rid, length in enumerate((5, 25, 60))
    ]
    gguf = quantised(case)
    flags = {"speculative_draft_model_path": str(gguf), "speculative_algorithm": "STANDALONE"}
    answers = run(start(gguf, chunked_prefill_size=19, threads=2, speculative_adaptive=False, **flags), requests)
    plain = start(gguf, speculative_algorithm="NONE", threads=1)
    assert answers == [run(plain, [entry])[0] for entry in requests]
    assert accepted(answers) > 5


def test_a_quantised_mtp_layer_leaves_the_answer_alone(quantised):
    asked = [request(PROMPT, max_new_tokens=10)]
    loop = start(quantised("hybrid"), threads=1, speculative_adaptive=False)
    assert loop.info.config.speculative_algorithm == "NEXTN"
    assert run(loop, asked) == run(start(quantised("hybrid"), threads=1, speculative_algorithm="NONE"), asked)


@pytest.mark.parametrize("case", ["mixed", "hybrid", "MXFP4"])
def test_reordered_and_stacked_matrices_keep_their_codes(quantised, case):
    tensors = Checkpoint(quantised(case)).tensors
    assert [name for name, tensor in tensors.items() if tensor.quantised and not tensor.codes] == []


@pytest.mark.parametrize("case", ["mixed", "widened"])
def test_only_a_widened_type_gets_a_notice(quantised, caplog, case):
    start(quantised(case), speculative_algorithm="NONE", threads=1)
    assert ("tensors in IQ3_S cannot run as they are stored" in caplog.text) == (case == "widened")
    assert ("cannot run" in caplog.text) == (case == "widened")


def test_ranks_give_the_answers_of_one(quantised):
    arrivals = loads(0)["prefill beside verify"]
    with ranks(quantised("mixed"), tp_size=2) as group:
        answers = serve(group, arrivals)
    assert answers == on_one_rank(quantised("mixed"), arrivals)
