"""Each kind of model and drafter in graphs. A wrong draft never shows in the answer, so its scores are compared too."""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import transformers

from tercel.backends.torch import TorchBackend
from tercel.core.errors import LoadError
from tercel.runner.graph.drafting import DeviceDrafter
from tests.blocks.oracles import SLIDING, SpecForge, dflash2
from tests.cuda.twins import assert_near_twin, on_twin
from tests.models.cases import write_case
from tests.mtp.checkpoints import CLUSTERS, GEMMA_EXPERTS, write_pair
from tests.quantised.checkpoints import fixture_twins
from tests.support.hybrid import FULL, LINEAR, write_hybrid
from tests.support.running import accepted, request, run, start
from tests.support.tiny import write_model

FLAGS = {"page_size": 4, "max_running_requests": 2, "chunked_prefill_size": 16}
TREE = {
    "speculative_adaptive": False,
    "speculative_num_steps": 2,
    "speculative_eagle_topk": 2,
    "speculative_num_draft_tokens": 4,
    "speculative_draft_model_quantization": "unquant",
}
HYBRID = {"layer_types": [LINEAR, FULL], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
GEMMA = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
SHARING_GEMMA = {"num_hidden_layers": 3, "layer_types": [*GEMMA["layer_types"], "full_attention"]}
PROMPT = [5, 2, 30, 1, 7, 7]


def own_draft(family, **options):
    def write(folder):
        pair = write_pair(folder, family, **options)
        return pair.folder, pair.flags

    return write


def block_draft(make_oracle):
    def write(folder):
        if not find_spec("speculators"):
            pytest.skip("needs the block drafters' own code")
        target = write_model(folder / "target", num_hidden_layers=2, num_key_value_heads=1)
        oracle = make_oracle(transformers.AutoModelForCausalLM.from_pretrained(target))
        return target, {"speculative_draft_model_path": str(oracle.save(folder / "draft"))}

    return write


DRAFTED = {
    "Qwen3.5 MoE with MTP": lambda folder: (write_hybrid(folder, moe=True, **HYBRID).folder, {}),
    "DeepSeek-V3 with NEXTN": own_draft("deepseek_v3", num_hidden_layers=1),
    "GLM with NEXTN": own_draft("glm4_moe", num_hidden_layers=1, num_key_value_heads=1),
    "Gemma 4 E2B with clusters": own_draft("gemma4_text", assistant=CLUSTERS, num_kv_shared_layers=1, **SHARING_GEMMA),
    "Gemma 4 MoE with its assistant": own_draft("gemma4_text", **GEMMA | GEMMA_EXPERTS),
    "DFlash": block_draft(lambda target: SpecForge(target, target_layer_ids=[0])),
    "DSpark": block_draft(lambda target: SpecForge(target, SLIDING, markov_rank=8, target_layer_ids=[0])),
    "DFlash 2": block_draft(lambda target: dflash2(target, aux_hidden_state_layer_ids=[1])),
}


def watch_scores(monkeypatch):
    """Return two lists that get the finite scores of every ranked row: those on the device, and the twin's."""
    ours = []
    theirs = []
    rank = DeviceDrafter._rank
    rank_drafts = TorchBackend.rank_drafts

    def on_device(drafter, trees, scores, *arguments, **options):
        ours.append(scores)
        return rank(drafter, trees, scores, *arguments, **options)

    def on_host(scores, *arguments):
        theirs.extend(np.sort(row[np.isfinite(row)]) for row in scores)
        return rank_drafts(scores, *arguments)

    monkeypatch.setattr(DeviceDrafter, "_rank", on_device)
    monkeypatch.setattr(TorchBackend, "rank_drafts", staticmethod(on_host))
    return ours, theirs


@pytest.mark.parametrize("case", DRAFTED)
def test_a_model_and_its_drafter_match_the_torch_backend(device, tmp_path, monkeypatch, case):
    target, draft = DRAFTED[case](tmp_path)
    entry = request(PROMPT, max_new_tokens=4)
    ours, theirs = watch_scores(monkeypatch)
    # A real graph would not run the watcher, but its stand-in does.
    loop = start(target, device="cuda", disable_cuda_graph=not device.interpreted, **FLAGS | TREE | draft)
    ours.clear()
    answers = run(loop, [entry])
    assert_near_twin(answers, run(start(target, device="torch", **FLAGS | TREE | draft), [entry]))
    rows = [np.sort(row[np.isfinite(row)]) for scores in ours for row in scores.cpu().numpy()]
    gaps = [min(np.abs(row - twin).max() for row in rows if len(row) == len(twin)) for twin in theirs]
    assert len(gaps) >= 3
    assert max(gaps) < 0.02
    if not device.interpreted:
        assert run(start(target, device="cuda", **FLAGS | TREE | draft), [entry]) == answers


def test_a_hybrid_has_the_same_bits_with_trees_and_from_their_snapshots(device, tmp_path):
    folder = write_hybrid(tmp_path, mtp=False, **HYBRID).folder
    entries = [request(PROMPT, "drafted", max_new_tokens=8), request([9], "short", max_new_tokens=2)]
    cold = start(folder, device="cuda", speculative_algorithm="NONE", disable_radix_cache=True, **FLAGS)
    plain = run(cold, entries)
    assert_near_twin(plain, on_twin(folder, entries))

    loop = start(folder, device="cuda", speculative_adaptive=False, speculative_num_draft_tokens=4, **FLAGS)
    drafted = run(loop, [replace(entries[0], prediction=plain[0].tokens), entries[1]])
    assert drafted == plain
    assert accepted(drafted) > 3
    follow_up = request(PROMPT + plain[0].tokens[:7], max_new_tokens=2)
    (warm,) = run(loop, [follow_up])
    assert warm.last.cached_tokens == 12  # so its first round starts from a snapshot that a replay took
    assert [warm] == run(cold, [follow_up])


def test_a_hybrid_is_refused_as_a_standalone_draft(device, tmp_path):
    folder = write_hybrid(tmp_path, mtp=False, **HYBRID).folder
    with pytest.raises(LoadError, match="a STANDALONE draft with recurrent layers"):
        start(folder, device="cuda", speculative_draft_model_path=str(folder))


@pytest.mark.parametrize("case", ["gpt-oss", "gemma3", "ministral3", "phi4-mini"])
def test_other_families(device, tmp_path, case):
    folder = write_case(tmp_path, case, num_hidden_layers=2)
    entry = request(PROMPT[:3], max_new_tokens=1, prompt_start=0)
    loop = start(folder, device="cuda", speculative_algorithm="NONE", **FLAGS)
    assert_near_twin(run(loop, [entry]), on_twin(folder, [entry]))


@pytest.mark.parametrize("name", ["awq", "compressed-tensors-actorder"])
def test_a_quantised_checkpoint_stays_in_four_bits(device, tmp_path, name):
    small, wide = fixture_twins(name, tmp_path)
    entry = request(PROMPT[:3], max_new_tokens=1, prompt_start=0)
    loop = start(small, device="cuda", speculative_algorithm="NONE", **FLAGS)
    assert_near_twin(run(loop, [entry]), on_twin(wide, [entry]), tolerance=0.05)
    down = loop.runner.target.model.layers[0].mlp.down
    assert (down.weight.dtype, 2 * down.weight.shape[1]) == (torch.uint8, down.inputs)
