"""Exporting and importing pages, on both backends."""

import numpy as np
import pytest

from tercel.backends import create_backend
from tercel.backends.base import AttentionSpec
from tercel.core.errors import InvariantError
from tercel.core.step import Span, Step

LAYERS = 3
HEADS = 2


@pytest.fixture(scope="module", params=["cpu", "torch"])
def backend(request):
    return create_backend(request.param, 1)


@pytest.mark.parametrize(("page_size", "dim"), [(1, 16), (5, 6), (16, 64), (48, 24)])
def test_pages_hold_what_attention_stored_and_serve_another_store(backend, page_size, dim):
    rng = np.random.default_rng(0)
    rows = 2 * page_size
    source, copy = (backend.make_kv_store(LAYERS, HEADS, dim, 7, page_size) for _ in range(2))
    qkv = rng.standard_normal((LAYERS, rows + 1, 3, HEADS, dim), np.float32)

    def attend(store, pages, layer, start, end):
        unrotated = AttentionSpec(layer, HEADS, HEADS, dim, np.zeros(dim // 2, np.float32))
        batch = backend.prepare(
            Step([Span([pages], 3 * page_size, start, end - start, [0] * (end - start))], []), store
        )
        x = backend.from_numpy(qkv[layer, start:end].reshape(end - start, -1))
        return backend.to_numpy(backend.attend(x, backend.make_attention(unrotated), batch))

    for layer in range(LAYERS):
        attend(source, [6, 1, 2], layer, 0, rows)
    data = np.empty(rows * LAYERS * 2 * HEADS * dim, np.uint16)
    backend.export_pages(source, [6, 1], data)
    assert np.array_equal(data.view(np.float16), qkv[:, :rows, 1:].swapaxes(0, 1).astype(np.float16).flatten())

    backend.import_pages(copy, [3, 0], data)
    for layer in range(LAYERS):
        expected = attend(source, [6, 1, 2], layer, rows, rows + 1)
        assert np.array_equal(attend(copy, [3, 0, 5], layer, rows, rows + 1), expected)
    backend.export_pages(copy, [1, 4], data)
    assert not data.any()


@pytest.mark.parametrize("operation", ["export_pages", "import_pages"])
def test_pages_and_sizes_are_checked(backend, operation):
    copy = getattr(backend, operation)
    store = backend.make_kv_store(1, 1, 2, 3, 4)
    size = 16
    copy(store, [], np.zeros(0, np.uint16))
    for pages, values in (([3], size), ([-1], size), ([0], size - 1), ([0], size + 1), ([], size)):
        with pytest.raises(InvariantError):
            copy(store, pages, np.zeros(values, np.uint16))
