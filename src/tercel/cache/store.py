"""The memory of one model's cache groups. Models read and write it only through the batches that it prepares."""

from collections.abc import Sequence

import numpy as np

from tercel.backends.base import Backend, Batch, Halves, KVStore
from tercel.backends.recurrent import StateSpec
from tercel.cache.groups import CacheGroup, CacheSpec
from tercel.cache.shape import PoolShape
from tercel.cache.states import RecurrentStates
from tercel.core.errors import InvariantError
from tercel.core.step import ModelInput, Span, StateSlots, Step


class CacheStore:
    """Holds one model's KV and recurrent states. `groups` has the numbers of its cache groups in the pool."""

    def __init__(self, backend: Backend, shape: PoolShape, groups: range) -> None:
        self.shape = shape
        self.groups = groups
        self.kv_stores: dict[int, KVStore] = {}
        self.states: RecurrentStates | None = None
        for index in groups:
            group = shape.groups[index]
            if isinstance(group.spec, StateSpec):
                self.states = RecurrentStates(backend, index, group.layers, group.spec, shape.pages[index])
            else:
                self.kv_stores[index] = _allocate(backend, group, group.spec, shape.pages[index], shape.page_size)
        self._backend = backend
        self._windows = {index: window for index in groups if (window := shape.groups[index].window)}

    def prepare(self, step: ModelInput, walks: Batch | None = None) -> list[Batch]:
        """Make a batch for each of the model's groups, which tells the kernels where the step's rows are cached.

        A GPU's captured round prepares the recurrent group's batch itself, and passes it as `walks`.
        """
        for group, window in self._windows.items():
            for span in step.spans if isinstance(step, Step) else ():
                self._check_window(span, group, window)
        batches = {group: self._backend.prepare(step, store, group) for group, store in self.kv_stores.items()}
        if self.states:
            if walks is None:
                assert isinstance(step, Step)
                walks = self.states.prepare(step.spans)
            batches[self.states.group] = walks
        return [batches[group] for group in self.groups]

    def probe_span(self, context: int, tokens: Sequence[int]) -> Span:
        """A span for timing a pass before the pool is in use. Its `context` tokens and its run all lie on page 0."""
        length = context + len(tokens)
        tables = [[0] * (length // self.shape.page_size + 1)] * self.groups.stop
        states = {self.states.group: StateSlots(live=0, snapshots={context: 1})} if self.states else {}
        return Span(tables, length, context, len(tokens), tokens, states=states)

    def commit(self, spans: Sequence[Span], paths: Sequence[Sequence[int]]) -> None:
        """Make each span's run, and then the accepted path through its tree, part of its request's prefix.

        This is called after every pass that adds to a prefix, also when no path has a node. The exception is a GPU's
        captured round, which knows its paths only on the device, and commits them there.
        """
        if self.states:
            self.states.commit(spans, paths)
        moves = [
            (span, span.start + span.run + node, span.start + span.run + depth)
            for span, path in zip(spans, paths, strict=True)
            for depth, node in enumerate(path)
            if node != depth
        ]
        if not moves:
            return
        for group, store in self.kv_stores.items():
            sources = [self._slot(span, group, source) for span, source, _ in moves]
            targets = [self._slot(span, group, target) for span, _, target in moves]
            self._backend.move_slots(store, sources, targets)

    def export_pages(self, group: int, pages: Sequence[int], out: Halves) -> None:
        """As `Backend.export_pages`. A recurrent group's page is one state."""
        if self.states and group == self.states.group:
            (slot,) = pages
            self.states.export_state(slot, out.view(np.float32))
        else:
            self._backend.export_pages(self.kv_stores[group], pages, out)

    def import_pages(self, group: int, pages: Sequence[int], data: Halves) -> None:
        if self.states and group == self.states.group:
            (slot,) = pages
            self.states.import_state(slot, data.view(np.float32))
        else:
            self._backend.import_pages(self.kv_stores[group], pages, data)

    def _slot(self, span: Span, group: int, index: int) -> int:
        page, offset = divmod(index, self.shape.page_size)
        return span.page_tables[group][page] * self.shape.page_size + offset

    def _check_window(self, span: Span, group: int, window: int) -> None:
        oldest = max(span.start - window + 1, 0)
        if span.tokens and span.page_tables[group][oldest // self.shape.page_size] == self.shape.pages[group]:
            raise InvariantError(f"a row at {span.start} sees position {oldest}, whose page has left the window")


def _allocate(backend: Backend, group: CacheGroup, spec: CacheSpec, pages: int, page_size: int) -> KVStore:
    if group.window:
        pages += 1  # the null page
    if spec.latent:
        return backend.make_latent_store(group.layers, spec.head_dim, pages, page_size)
    return backend.make_kv_store(group.layers, spec.kv_heads, spec.head_dim, pages, page_size)
