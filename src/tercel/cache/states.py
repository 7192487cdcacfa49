"""The memory of a recurrent cache group, and the check that every pass starts from the state of its own prefix."""

from collections.abc import Sequence

from tercel.backends.base import Backend, Batch, Floats
from tercel.backends.recurrent import NO_STATE, Replay, Save, StateSpec, StateWalk, recurrent
from tercel.core.errors import InvariantError
from tercel.core.step import Span


class RecurrentStates:
    """Turns spans into the backend's walks. `group` is the cache group's number in the pool."""

    def __init__(self, backend: Backend, group: int, layers: int, spec: StateSpec, slots: int) -> None:
        self.group = group
        self._backend = recurrent(backend)
        self._store = self._backend.make_state_store(layers, spec, slots)
        # By slot, how many tokens its state has read. A slot that no pass has written is not listed.
        self._positions: dict[int, int] = {}

    def prepare(self, spans: Sequence[Span]) -> Batch:
        """Plan a pass. It adds each run to its request's state, and leaves the trees to `commit`."""
        return self._backend.prepare_walks([self._walk(span) for span in spans], self._store)

    def commit(self, spans: Sequence[Span], paths: Sequence[Sequence[int]]) -> None:
        """Add each accepted path to its request's state."""
        replays = []
        for span, path in zip(spans, paths, strict=True):
            live = span.states[self.group].live
            root_end = span.start + span.run
            self._check(live, root_end)
            replays.append(Replay(live, path, self._advance(span, root_end, len(path))))
        self._backend.replay(self._store, replays)

    def export_state(self, slot: int, out: Floats) -> None:
        self._backend.export_state(self._store, slot, out)

    def import_state(self, slot: int, data: Floats) -> None:
        self._backend.import_state(self._store, slot, data)
        self._positions.pop(slot, None)

    def _walk(self, span: Span) -> StateWalk:
        slots = span.states[self.group]
        source = slots.snapshots.get(span.start, slots.live) if span.start else NO_STATE
        self._check(source, span.start)
        saves = self._advance(span, span.start, span.run)
        return StateWalk(source, slots.live, span.run, saves, span.parents, len(span.tokens) - span.run)

    def _advance(self, span: Span, start: int, tokens: int) -> list[Save]:
        """Note that the span's state reads more tokens, and return the snapshots that fall among them."""
        slots = span.states[self.group]
        self._positions[slots.live] = start + tokens
        saves = []
        for position, slot in sorted(slots.snapshots.items()):
            if start < position <= start + tokens:
                self._positions[slot] = position
                saves.append(Save(position - start, slot))
        return saves

    def _check(self, slot: int, position: int) -> None:
        found = self._positions.get(slot, position)
        if found != position:
            raise InvariantError(f"a row at {position} would start from a recurrent state that has read {found} tokens")
