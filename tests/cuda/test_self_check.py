"""The start-up check passes right kernels, and names each kind of wrong one."""

from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import torch
from triton.compiler.errors import CompilationError

from tercel.backends import Unsupported
from tercel.backends.cuda import activations, attention, backend, products, rowwise, sampling, self_check, states
from tercel.runner.graph import round as device_round
from tercel.runner.graph import self_check as model_check
from tercel.runner.graph import startup
from tercel.runner.graph.startup import check_device
from tests.support.hybrid import FULL, LINEAR, write_hybrid
from tests.support.running import start
from tests.support.tiny import write_model

HYBRID = {"layer_types": [LINEAR, FULL], "linear_num_key_heads": 1, "linear_num_value_heads": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 3, "num_experts_per_tok": 2}
FLAGS = {"speculative_algorithm": "NONE", "max_running_requests": 1, "chunked_prefill_size": 16}


@pytest.fixture(scope="module")
def checks(device, tmp_path_factory):
    """The arguments with which a start checks a model of every kind of kernel. A graph would hide a spoilt one."""
    model = write_hybrid(tmp_path_factory.mktemp("model"), moe=True, mtp=False, dtype="bfloat16", **HYBRID, **HEADS)
    trees = {"speculative_algorithm": "NGRAM", "speculative_adaptive": False, "speculative_num_draft_tokens": 3}
    with mock.patch.multiple(startup, check_device=mock.DEFAULT, check_rounds=mock.DEFAULT) as calls:
        start(model.folder, device="cuda", disable_cuda_graph=True, **FLAGS | trees)
    return {name: call.call_args.args for name, call in calls.items()}


@pytest.fixture
def started(checks):
    return checks["check_device"]


@pytest.fixture(autouse=True)
def short_texts(device, monkeypatch):
    if device.interpreted:
        monkeypatch.setattr(self_check, "CONTEXT", 9)
        monkeypatch.setattr(self_check, "RUN", 3)
        monkeypatch.setattr(model_check, "PREFIX", 3)


def spoil(monkeypatch, owner, name, change):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: change(right(*arguments), *arguments))


def test_right_kernels_pass(started):
    models, cuda = started
    check_device(models, cuda)
    assert all((cuda.used.matrices, cuda.used.groups, cuda.used.attentions, cuda.used.delta_nets))


def test_a_product_with_one_output_passes_though_some_results_are_nearly_zero(device, normal):
    cuda = backend.CudaBackend(device, 1)
    for inputs in range(16, 48, 4):
        weights = normal(1, inputs)
        cuda.linear(cuda.from_numpy(np.ones((1, inputs), np.float32)), cuda.make_matrix([weights], "bf16"))
    self_check.check_kernels(cuda)


def test_right_rounds_pass(checks):
    model_check.check_rounds(*checks["check_rounds"])


@pytest.mark.parametrize(("owner", "name"), [(attention, "move_slots"), (device_round, "replay_paths")])
def test_a_round_that_does_not_commit_its_path_is_found(checks, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: None)
    with pytest.raises(Unsupported, match="a captured round gives other results"):
        model_check.check_rounds(*checks["check_rounds"])


def without_last_row(result, *_):
    result[-1] = 0
    return result


@pytest.mark.parametrize(
    ("owner", "name", "kind", "cause"),
    [
        (activations, "_apply", None, "an activation"),
        (rowwise, "rms_norm", "norms", "the norm"),
        (products, "multiply", "matrices", r"the product with \d+ x 64 weights"),
        (products, "multiply_grouped", "groups", "the experts' product"),
        (backend, "attend", "attentions", "attention with 2 heads of 32"),
        (states, "finish_layer", "delta_nets", "the delta net"),
    ],
)
def test_a_wrong_kernel_is_named(started, monkeypatch, owner, name, kind, cause):
    _, cuda = started
    monkeypatch.setattr(cuda, "used", backend.Used(**{kind: getattr(cuda.used, kind)} if kind else {}))
    spoil(monkeypatch, owner, name, without_last_row)
    with pytest.raises(Unsupported, match=f"its kernel for {cause}.* gives wrong results"):
        self_check.check_kernels(cuda)


def test_a_wrong_sampler_is_named(started, monkeypatch):
    spoil(monkeypatch, sampling, "sample", lambda sampled, logits, *_: logits.argmax(1))
    with pytest.raises(Unsupported, match="sampling"):
        model_check.check_sampling(started[1], vocabulary=96)


@pytest.mark.parametrize(
    ("place", "is_there"),
    [
        ("alone", lambda layout: len(layout.positions) == 1),
        ("in a tree", lambda layout: layout.ancestor_slots is not None),
        ("in a batch", lambda layout: len(layout.positions) == 4 and layout.ancestor_slots is None),
    ],
)
def test_bits_that_depend_on_a_rows_place_are_found(started, monkeypatch, place, is_there):
    spoil(monkeypatch, backend, "attend", lambda out, qkv, _, store, layout, *rest: out * (1 + is_there(layout) / 64))
    with pytest.raises(Unsupported, match=f"other bits {place} than"):
        model_check.check_same_bits(started[0].target.model, page_size=4)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 GB"), "too little GPU memory"),
        (Unsupported("its kernel for sampling gives wrong results"), "sampling gives wrong results"),
        (
            CompilationError(None, None, "no such type"),
            r"failed to compile or to run \(CompilationError: .*no such type",
        ),
    ],
)
def test_after_a_failure_auto_runs_on_the_cpu_and_cuda_stops(device, tmp_path, monkeypatch, caplog, error, cause):
    def fail(*_):
        raise error

    folder = write_model(tmp_path, num_hidden_layers=1)
    monkeypatch.setattr("tercel.runner.device.gpu_likely", lambda: True)
    monkeypatch.setattr(startup, "check_device", fail)
    with pytest.raises(Unsupported, match=cause) as stopped:
        start(folder, device="cuda", **FLAGS)
    if find_spec("tercel.backends._native"):
        assert start(folder, **FLAGS).info.config.device == "cpu"
        assert f"Running on the CPU, because {stopped.value}" in caplog.text
