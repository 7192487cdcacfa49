import json
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tercel.core.errors import LoadError
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.eagle import head_algorithm
from tercel.loader.eagle.config import LAYER_IDS, default_taps
from tercel.loader.eagle.stamp import make_stamp
from tests.support.heads import draft_logits, write_head

KINDS = [("EAGLE", {"bias": True}), ("EAGLE3", {"draft_vocab_size": 40})]
NORM = np.linspace(0.5, 1.5, 64, dtype=np.float32)


def logits_of(head):
    features = np.random.default_rng(0).standard_normal((5, 64 * len(head.taps)))
    return draft_logits(head, features, list(range(8)), 3)


def renamed(rule):
    def edit(tensors):
        for name in list(tensors):
            tensors[rule(name)] = tensors.pop(name)

    return edit


def test_the_tensors_tell_the_algorithm(target, tmp_path):
    assert head_algorithm(Checkpoint(target)) is None
    for algorithm in ("EAGLE", "EAGLE3"):
        assert head_algorithm(Checkpoint(write_head(tmp_path / algorithm, target, algorithm))) == algorithm


def test_a_heads_experts_may_have_mixtrals_names(target, load, tmp_path):
    def as_in_mixtral(name):
        name = name.replace(".mlp.", ".block_sparse_moe.")
        return name.replace("gate_proj", "w1").replace("down_proj", "w2").replace("up_proj", "w3")

    usual = write_head(tmp_path / "usual", target, num_experts=3)
    older = write_head(tmp_path / "older", target, num_experts=3, edit=renamed(as_in_mixtral))
    np.testing.assert_array_equal(logits_of(load(older)), logits_of(load(usual)))


def test_an_ordinary_model_is_not_a_head(target, load):
    with pytest.raises(LoadError, match="is not an EAGLE head"):
        load(target)


@pytest.mark.parametrize(("algorithm", "config"), KINDS)
def test_every_missing_or_misshapen_tensor_is_named(target, load, tmp_path, algorithm, config):
    names = set(Checkpoint(write_head(tmp_path, target, algorithm, **config)).tensors) - {"t2d"}
    assert len(names) >= 10
    for name in names:
        for edit, fault in [
            (lambda t, n=name: t.pop(n), "missing"),
            (lambda t, n=name: t.update({n: t[n][1:]}), "shape"),
        ]:
            with pytest.raises(LoadError, match=f"{name.removeprefix('midlayer')} .*{fault}"):
                load(write_head(tmp_path, target, algorithm, edit=edit, **config))


@pytest.mark.parametrize(("algorithm", "config"), KINDS)
@pytest.mark.parametrize("name", ["input_norm.weight", "fc_norm.0.weight", "layers.1.input_layernorm.weight"])
def test_an_unknown_tensor_is_named(target, load, tmp_path, algorithm, config, name):
    with pytest.raises(LoadError, match=f"unknown tensor {name}"):
        load(write_head(tmp_path, target, algorithm, edit=lambda tensors: tensors.update({name: NORM}), **config))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"vocab_size": 97}, "another target: it needs a vocabulary of 97"),
        ({"hidden_size": 32}, "another target: it needs a hidden size of 32"),
        ({"target_hidden_size": 128}, "another target: it needs a hidden size of 128"),
        ({"eagle_config": {LAYER_IDS: [1, 15, 28]}}, r"another target: it reads the layers \[1, 15, 28\]"),
        ({"eagle_config": {LAYER_IDS: [1, 2, 7]}}, "last layer"),
        ({"eagle_config": {LAYER_IDS: "1,2,3"}}, "list of integers"),
        ({"eagle_config": [1]}, "eagle_config must be an object"),
        ({"num_aux_hidden_states": 4}, "num_aux_hidden_states is 4"),
        ({"speculators_model_type": "peagle"}, "'peagle'"),
        ({"bias": True}, "fc.bias is missing"),
        ({"tercel": {"format_version": 2}}, "format version 2"),
        ({"tercel": {"format_version": 1, "target": "other", "target_digest": "0"}}, "another target, other"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(target, load, tmp_path, config, message):
    with pytest.raises(LoadError, match=message):
        load(write_head(tmp_path, target, **config))


def test_a_stamped_head_loads_with_its_own_target(target, load, tmp_path):
    assert load(write_head(tmp_path, target, tercel=make_stamp("tiny", Checkpoint(target)))).taps == (2, 4, 5)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 0, 94], "token 96, outside"),
        ([-1, 0, 0], "token -1, outside"),
        ([1, 0, 0], "twice"),
        ([0.0] * 3, "integers"),
    ],
)
def test_a_bad_d2t_is_refused(target, load, tmp_path, offsets, message):
    write_head(tmp_path, target, draft_vocab_size=3, edit=lambda tensors: tensors.update(d2t=np.array(offsets)))
    with pytest.raises(LoadError, match=message):
        load(tmp_path)


def test_layer_ids_name_outputs_under_eagle_config_and_inputs_at_the_top(target, load, tmp_path):
    assert load(write_head(tmp_path, target, eagle_config={LAYER_IDS: [0, 3, 6]})).taps == (1, 4, 7)
    assert load(write_head(tmp_path, target, **{LAYER_IDS: [0, 3, 6]})).taps == (0, 3, 6)


def test_a_head_may_read_only_the_final_state(target, load, tmp_path):
    def narrow(tensors):
        tensors["fc.weight"] = tensors["fc.weight"][:, :64].copy()

    head = load(write_head(tmp_path, target, edit=narrow, eagle_config={"use_aux_hidden_state": False}))
    assert head.taps == (8,)
    assert np.isfinite(logits_of(head)).all()


def test_default_layers_exist_in_every_target():
    assert default_taps(32) == (2, 16, 29)
    assert [default_taps(layers) for layers in (1, 2, 3, 4)] == [(0, 0, 0), (1, 1, 0), (2, 1, 0), (2, 2, 1)]


def test_spellings_of_one_head_give_the_same_logits(target, load, tmp_path):
    def with_norms(*names):
        return lambda tensors: tensors.update({f"{name}.weight": NORM**i for i, name in enumerate(names)})

    def logits(**options):
        return logits_of(load(write_head(tmp_path, target, **options)))

    prefixed = renamed(lambda name: "model." + name.replace("midlayer", "layers.0"))
    np.testing.assert_array_equal(logits(edit=prefixed), logits())
    numbered = with_norms("fc_norm.0", "fc_norm.1", "fc_norm.2")
    expected = logits(edit=numbered, fc_norm=True)
    named = with_norms("aux_norm_low", "aux_norm_mid", "aux_norm_high")
    np.testing.assert_array_equal(logits(edit=named, use_aux_norm=True), expected)
    np.testing.assert_array_equal(logits(edit=numbered, spec_config={"fc_norm": True}), expected)


def test_a_sliding_window_hides_old_rows(target, load, tmp_path):
    head = load(write_head(tmp_path, target, layer_types=["sliding_attention"], sliding_window=3))
    features = np.random.default_rng(0).standard_normal((5, 192))
    first, hidden, seen = (
        draft_logits(head, features, t, 1) for t in ([1, 1, 1, 1, 1], [1, 2, 1, 1, 1], [1, 1, 2, 1, 1])
    )
    np.testing.assert_array_equal(first, hidden)
    assert not np.allclose(first, seen)


def test_a_pickled_head_equals_its_safetensors_twin_and_needs_torch(target, load, tmp_path, monkeypatch):
    expected = logits_of(load(write_head(tmp_path, target, draft_vocab_size=40)))
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    np.testing.assert_array_equal(logits_of(load(tmp_path)), expected)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(LoadError, match="`torch` extra"):
        load(tmp_path)


@pytest.mark.parametrize(("algorithm", "config"), [("EAGLE", {}), ("EAGLE3", {}), ("EAGLE3", {"draft_vocab_size": 96})])
def test_a_token_map_keeps_its_columns(target, load, tmp_path, algorithm, config):
    write_head(tmp_path, target, algorithm, **config)
    kept = np.array([90, 3, 17], np.int32)
    head = load(tmp_path, token_ids=kept)
    assert head.token_ids.tolist() == [90, 3, 17]
    np.testing.assert_array_equal(logits_of(head), logits_of(load(tmp_path))[:, kept])


def test_a_token_map_is_refused_for_a_head_with_its_own_vocabulary(target, load, tmp_path):
    with pytest.raises(LoadError, match="--speculative-token-map does not apply"):
        load(write_head(tmp_path, target, draft_vocab_size=40), token_ids=np.array([1, 2], np.int32))


def test_a_borrowed_lm_head_is_repacked_in_a_smaller_format(target, load, tmp_path):
    write_head(tmp_path, target, "EAGLE")
    state = np.random.default_rng(0).standard_normal((1, 64), np.float32)
    exact, packed = (
        head.logits(head.backend.from_numpy(state)) for head in (load(tmp_path), load(tmp_path, fmt="int8"))
    )
    assert 0 < np.abs(exact - packed).max() < 0.05 * exact.std()


def test_a_damaged_config_is_named(target, load, tmp_path):
    config = write_head(tmp_path, target) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"draft_vocab_size": "32k"}))
    with pytest.raises(LoadError, match="draft_vocab_size must be a positive integer"):
        load(tmp_path)
