"""Large machines, played by many threads on few cores: the same bits, and enough tasks."""

import re
from pathlib import Path

import numpy as np
import pytest

from tercel.backends import cpu as cpu_module
from tercel.backends.base import AttentionSpec, Draw
from tercel.backends.cpu import CpuBackend
from tercel.backends.topology import ThreadPlace
from tercel.core.step import Span, Step
from tests.backends.test_linear import product


def backend_on(nodes):
    """A backend with a thread for each of these nodes, whether or not this machine has them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_module, "place_threads", lambda *_: [ThreadPlace(node) for node in nodes])
        return CpuBackend(len(nodes))


@pytest.fixture(scope="module", params=[[None] * 64, [0] * 40 + [1] * 24 + [5] * 64], ids=["64", "128 on 3 nodes"])
def large(request):
    return backend_on(request.param)


@pytest.fixture(scope="module")
def single():
    return CpuBackend(1)


@pytest.mark.parametrize("fmt", ["bf16", "int8", "int4"])
@pytest.mark.parametrize(
    ("outputs", "inputs", "gated"), [(20, 70, False), (700, 2500, False), (1024, 1024, False), (330, 1100, True)]
)
def test_products_and_packed_bytes_are_the_same(single, large, normal, fmt, outputs, inputs, gated):
    parts = [normal(outputs, inputs) for _ in range(1 + gated)]
    options = {"bias": normal(outputs * len(parts)), "gated": gated}
    matrix = single.make_matrix(parts, fmt, **options)
    packed = single.packed_bytes(matrix)
    made = large.make_matrix(parts, fmt, **options)
    restored = large.matrix_from_packed(packed, outputs * len(parts), inputs, fmt, **options)
    assert large.packed_bytes(made).tobytes() == packed.tobytes()
    for rows in (1, 16, 130):
        x = normal(rows, inputs)
        expected = product(single, x, matrix).tobytes()
        assert {product(large, x, one).tobytes() for one in (made, restored)} == {expected}


def test_experts_and_sampling_are_the_same(single, large, normal):
    weights = [normal(200, 200) for _ in range(12)]
    x = normal(300, 200)
    logits = normal(300, 12)
    draws = [Draw(row, 0.8, 50, 0.9, 0.0, row) for row in range(300)]

    def results(backend):
        group = backend.make_group([backend.make_matrix([part], "int8") for part in weights])
        given = backend.from_numpy(x)
        choices, shares = backend.route(backend.from_numpy(logits), 4, True)
        chosen = backend.grouped_linear(given, group, choices.ravel(), np.arange(1200, dtype=np.int32) // 4)
        mixed = backend.to_numpy(backend.mix(chosen, shares, given))
        return mixed.tobytes(), backend.sample(mixed, draws)

    assert results(large) == results(single)


def long_attention(backend, context, window=None):
    """16 rows with Llama-8B's heads, beside a short request. The long one's pages repeat, to save memory."""
    store = backend.make_kv_store(1, 8, 128, 12, 16)
    random = np.random.default_rng(0)
    backend.import_pages(store, range(12), random.standard_normal(12 * 16 * 2048).astype(np.float16).view(np.uint16))
    pages = [*random.integers(10, size=context // 16).tolist(), 10]
    spans = [Span([pages], context + 16, context, 1, [0] * 16, [-1, *range(14)]), Span([[11]], 16, 3, 1, [0])]
    frequencies = np.linspace(1, 0.001, 64, dtype=np.float32)
    layer = backend.make_attention(AttentionSpec(0, 32, 8, 128, frequencies, window=window))
    qkv = backend.from_numpy(random.standard_normal((17, 48 * 128), np.float32))
    batch = backend.prepare(Step(spans, []), store)
    return lambda: backend.to_numpy(backend.attend(qkv, layer, batch)).tobytes()


@pytest.mark.parametrize("window", [None, 700])
def test_attention_is_the_same_in_any_number_of_waves(single, large, window):
    expected = long_attention(single, 8192, window)()
    assert long_attention(large, 8192, window)() == expected
    assert long_attention(backend_on([None] * 3), 8192, window)() == expected


def test_attention_keeps_splitting_at_long_contexts(large):
    assert max(large.count_tasks(long_attention(large, 32768))) >= 4 * large.threads


@pytest.mark.parametrize(("outputs", "inputs", "rows"), [(2048, 2048, 1), (1056, 8192, 16), (576, 576, 512)])
def test_a_narrow_product_has_a_task_for_every_thread(large, outputs, inputs, rows):
    matrix = large.make_matrix([np.ones((outputs, inputs), np.float16)], "bf16")
    x = large.from_numpy(np.ones((rows, inputs), np.float32))
    assert large.count_tasks(lambda: large.linear(x, matrix))[-1] >= large.threads


def test_a_batch_is_sampled_in_one_job(large, normal):
    logits = normal(48, 5000)
    assert large.count_tasks(lambda: large.sample(logits, [Draw(row, 1, -1, 1, 0, 0) for row in range(48)])) == [48]


@pytest.mark.skipif(not Path("/sys/devices/system/node/node0").exists(), reason="needs a kernel with NUMA")
def test_weights_ask_for_their_node(normal):
    backend = backend_on([0, 0])
    packed = backend.packed_bytes(backend.make_matrix([normal(64, 64)], "bf16"))
    if "Seccomp:\t0" not in Path("/proc/self/status").read_text():
        pytest.skip("a container may forbid the request")
    assert re.search(rf"^{packed.ctypes.data:x} prefer:0 ", Path("/proc/self/numa_maps").read_text(), re.MULTILINE)
