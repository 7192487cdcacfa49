"""Mixtures of experts: against transformers, in each layout, under speculation, and split by a dispatcher."""

import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tercel.backends.cpu import CpuBackend
from tercel.core.errors import LoadError
from tercel.core.step import Span, Step
from tercel.drafting.costs import measure_costs
from tercel.layers.dispatch import LOCAL, LocalDispatcher
from tercel.loader import formats
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import read_config
from tercel.loader.eagle import load_head
from tercel.loader.matrix_formats import packed_size
from tercel.loader.weights import CheckpointWeights
from tercel.models.causal_lm import CausalLM
from tercel.models.executor import Executor
from tests.models.test_architectures import TOKENS, our_logprobs, their_logprobs
from tests.mtp.checkpoints import edit_tensors
from tests.support.heads import draft_logits, write_head
from tests.support.oracle import half_cache
from tests.support.running import accepted, request, run, start
from tests.support.tiny import EXPERT_FAMILIES, edit_config, write_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CASES = {
    "granite": ("granitemoe", {"tie_word_embeddings": True, "rms_norm_eps": 0.05}),
    "granite-biased": ("granitemoe", {"attention_bias": True}),
    "mixtral": ("mixtral", {}),
    # With seed 0, two experts of one row are so close that the float16 KV swaps them.
    "mixtral-window": ("mixtral", {"sliding_window": 20, "seed": 1}),
    "qwen3": ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    "qwen3-sparse": ("qwen3_moe", {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 9}),
}


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("granite"), "granitemoe")


class Share(LocalDispatcher):
    """Loads some of the experts, and notes the choices of each call."""

    def __init__(self, own=range(8)):
        self.own = own
        self.calls = []

    def own_experts(self, total):
        return self.own

    def run(self, x, choices, total, compute):
        self.calls.append(choices)
        return super().run(x, choices, total, compute)


def load(folder, dispatcher=LOCAL, fmt="f32", **options):
    weights = CheckpointWeights(Checkpoint(folder), CpuBackend(1), fmt, dispatcher=dispatcher, **options)
    model = CausalLM(weights, read_config(folder))
    return model, weights


def causal_step(tokens, **options):
    return Step([Span([range(8)], len(tokens), 0, len(tokens), tokens)], range(len(tokens)), **options)


def forward(model, step):
    return Executor.alone(model, 8, 16).forward(step)


@pytest.mark.parametrize("case", CASES)
def test_logprobs_match_transformers(tmp_path, case):
    family, options = CASES[case]
    folder = write_model(tmp_path, family, **options)
    expected = their_logprobs(folder, cache=half_cache())
    for device in ("cpu", "torch"):
        np.testing.assert_allclose(our_logprobs(folder, device=device), expected, atol=0.01)


def test_granites_features_are_the_hidden_states_of_transformers(granite):
    with torch.no_grad():
        states = AutoModelForCausalLM.from_pretrained(granite)(torch.tensor([TOKENS]), output_hidden_states=True)
    model, _ = load(granite)
    features = model.backend.to_numpy(forward(model, causal_step(TOKENS, taps=(0, 1, 2, 3))).features)
    np.testing.assert_allclose(features, torch.cat(states.hidden_states, 2)[0], atol=0.01)


@pytest.mark.parametrize("family", EXPERT_FAMILIES)
def test_every_layout_gives_the_same_model(tmp_path, family):
    published = write_model(tmp_path / "published", family, dtype="bfloat16", shard_size="90KB")
    stacked = write_model(tmp_path / "stacked", family, dtype="bfloat16", published=False)
    pickled = shutil.copytree(stacked, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(stacked / "model.safetensors")
    torch.save(tensors, pickled / "pytorch_model.bin")
    assert any(name.endswith("experts.gate_up_proj") for name in tensors)
    assert "experts.gate_up_proj" not in (published / "model.safetensors.index.json").read_text()
    assert len({load(folder)[1].finish() for folder in (published, stacked, pickled)}) == 1


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_the_answer_is_the_same_with_batching_threads_and_drafts_that_have_experts(granite, tmp_path, quantization):
    rng = random.Random(0)
    requests = [
        request(rng.choices(range(96), k=5 + 9 * rid), rid, max_new_tokens=24, temperature=rid % 2, sampling_seed=1)
        for rid in range(5)
    ]
    plain = start(granite, quantization=quantization, speculative_algorithm="NONE", threads=1)
    expected = [run(plain, [entry])[0] for entry in requests]
    heads = [write_head(tmp_path / kind, granite, kind, num_experts=4) for kind in ("EAGLE", "EAGLE3")]
    for draft in (granite, *heads):
        flags = {"speculative_draft_model_path": str(draft), "speculative_adaptive": False, "chunked_prefill_size": 19}
        answers = run(start(granite, quantization=quantization, threads=2, **flags), requests)
        assert answers == expected
        assert accepted(answers) > (40 if draft == granite else 0)


def test_a_head_whose_experts_are_all_alike_equals_a_dense_head(granite, tmp_path):
    def copy_the_mlp(tensors):
        tensors.update({name: tensor for name, tensor in dense_tensors.items() if ".mlp." not in name})
        for name in tensors:
            if ".experts." in name:
                tensors[name] = dense_tensors[f"midlayer.mlp.{name.split('.')[-2]}.weight"]

    dense_tensors = {}
    share = Share(range(4))
    dense = write_head(tmp_path / "dense", granite, edit=dense_tensors.update)
    sparse = write_head(tmp_path / "sparse", granite, num_experts=4, moe_intermediate_size=80, edit=copy_the_mlp)
    edit_config(dense, num_experts=4, num_experts_per_tok=2)  # as if copied from the target
    target, weights = load(granite)
    features = np.random.default_rng(0).standard_normal((6, 3 * 48))
    heads = [load_head(Checkpoint(head), "f32", target, weights.checkpoint, None, share) for head in (dense, sparse)]
    np.testing.assert_allclose(*(draft_logits(head, features, TOKENS[:9], 3) for head in heads), atol=1e-4)
    assert len(share.calls) == 3


def test_a_head_that_borrows_granites_lm_head_scales_its_logits_alike(granite, tmp_path):
    target, weights = load(granite)
    head = load_head(Checkpoint(write_head(tmp_path, granite, "EAGLE")), "f32", target, weights.checkpoint, None)
    hidden = forward(target, causal_step(TOKENS)).hidden
    np.testing.assert_allclose(head.logits(hidden), target.logits(hidden), atol=1e-4)


def test_the_dispatcher_is_called_in_every_layer_even_with_no_rows(granite):
    share = Share()
    model, _ = load(granite, share)
    forward(model, Step([], []))
    forward(model, Step(causal_step(TOKENS).spans, []))
    assert [choices.shape for choices in share.calls] == [(0, 3)] * 3 + [(70, 3), (70, 3), (0, 3)]
    assert (np.diff(share.calls[3]) > 0).all()


def test_a_gated_shared_expert_matches_transformers_and_takes_no_rows(tmp_path):
    """Qwen2-MoE is not served, but it has Qwen3.5's shared expert beside ordinary attention."""

    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace(".shared_expert.", ".shared_experts.")] = tensors.pop(name)

    sizes = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
    folder = write_model(tmp_path, "qwen2_moe", shared_expert_intermediate_size=24, qkv_bias=False, **sizes)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS]), cache=half_cache()).logits[0]
    edit_tensors(folder, rename)
    edit_config(folder, architectures=["Qwen3MoeForCausalLM"])
    config = read_config(folder)
    layer = config.layers[0]
    experts = replace(layer.mlp, shared=replace(layer.mlp.expert, size=24), shared_gate=True)
    config = replace(config, layers=(replace(layer, mixer=replace(layer.mixer, head_norms=False), mlp=experts),) * 3)
    share = Share()
    model = CausalLM(CheckpointWeights(Checkpoint(folder), CpuBackend(1), "f32", dispatcher=share), config)
    forward(model, Step([], []))
    assert [choices.shape for choices in share.calls] == [(0, 3)] * 3
    np.testing.assert_allclose(model.logits(forward(model, causal_step(TOKENS)).hidden), expected, atol=0.01)


def test_ranks_load_only_their_experts_and_their_digests_join(granite):
    whole, first, second = (load(granite, Share(own))[1] for own in (range(8), range(3), range(3, 8)))
    assert {index for _, index in first.expert_digests} == {0, 1, 2}
    assert second.finish() != whole.finish()
    second.expert_digests |= first.expert_digests
    assert second.finish() == whole.finish()


@pytest.mark.parametrize("fmt", ["bf16", "int4"])
@pytest.mark.parametrize("own", [range(8), range(2, 4)])
def test_the_memory_estimate_is_what_is_loaded(tmp_path, monkeypatch, fmt, own):
    def make_matrix(backend, *args, **options):
        matrix = make(backend, *args, **options)
        sizes.append(len(backend.packed_bytes(matrix)))
        return matrix

    folder = write_model(tmp_path, "granitemoe", hidden_size=128, intermediate_size=128, num_hidden_layers=1)
    sizes = []
    make = CpuBackend.make_matrix
    monkeypatch.setattr(CpuBackend, "make_matrix", make_matrix)
    _, weights = load(folder, Share(own), fmt)
    assert sum(sizes) <= packed_size(weights.checkpoint, weights.backend, fmt, Share(own)) <= 1.04 * sum(sizes)


def test_a_second_start_takes_the_experts_from_the_cache(tmp_path, monkeypatch):
    def read_all_but_experts(file, name, *where):
        assert "experts" not in name
        assert "_linear" not in name
        return read(file, name, *where)

    read = formats._read

    def behaviour():
        model, weights = load(folder, fmt="int8", use_cache=True)
        return weights.finish(), model.logits(forward(model, causal_step(TOKENS)).hidden).tobytes()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = write_model(tmp_path / "model", "granitemoe", hidden_size=512, intermediate_size=512, num_hidden_layers=1)
    expected = behaviour()
    monkeypatch.setattr("tercel.loader.formats._read", read_all_but_experts)
    assert behaviour() == expected


def test_measured_costs_rise_as_rows_wake_experts(tmp_path):
    """On a clock that charges for each expert that a pass reads."""
    folder = write_model(tmp_path, "qwen3_moe", num_experts=32, num_experts_per_tok=2)
    share = Share(range(32))
    model, _ = load(folder, share)

    def clock():
        return sum(len(np.unique(choices)) for choices in share.calls)

    costs = measure_costs(Executor.alone(model, 8, 16), 1 << 20, clock)
    assert costs.seconds(1) == 3 * 2
    for rows in (4, 16, 64):
        before = clock()
        forward(model, causal_step(TOKENS[:rows]))
        assert costs.seconds(rows) == pytest.approx(clock() - before, rel=0.3)
    assert costs.seconds(128) <= 3 * 32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_experts_per_tok": 9}, "only 8 experts"),
        ({"num_local_experts": 4}, r"mlp.gate.weight .* has shape \[8, 48\]"),
        ({"intermediate_size": 40}, r"experts.0.gate_proj.weight .* has shape \[80, 48\]"),
        ({"residual_multiplier": 0}, "residual_multiplier must be a positive number"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(granite, tmp_path, change, message):
    edit_config(shutil.copytree(granite, tmp_path, dirs_exist_ok=True), **change)
    with pytest.raises(LoadError, match=message):
        start(tmp_path)


def test_a_shared_expert_is_refused_and_not_left_out(granite, tmp_path):
    file = shutil.copytree(granite, tmp_path, dirs_exist_ok=True) / "model.safetensors"
    extra = {"model.layers.0.shared_mlp.input_linear.weight": torch.ones(4, 48)}
    save_file(load_file(granite / file.name) | extra, file)
    with pytest.raises(LoadError, match=r"unknown tensor .*shared_mlp"):
        start(tmp_path)


def test_the_real_granite_answers_the_same_with_speculation():
    prompt = (
        "<|start_of_role|>user<|end_of_role|>Repeat this sentence exactly: The kestrel hovers over the field until a "
        "vole moves.<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"
    )
    loop = start(GRANITE, speculative_adaptive=False)
    tokens = loop.tokenizer.encode(prompt)
    (answer,) = run(loop, [request(tokens, max_new_tokens=14)])
    assert "kestrel hovers over the field" in answer.text
    assert accepted([answer]) > 4
    (prefill,) = run(loop, [request(tokens + answer.tokens, prompt_start=0, max_new_tokens=0)])
    assert prefill.prompt_logprobs[len(tokens) :] == answer.logprobs
