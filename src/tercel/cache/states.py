"""The memory of a recurrent cache group, and the check that every pass starts from the state of its own prefix."""

from collections.abc import Sequence

from tercel.backends.base import Backend, Batch, Floats
from tercel.backends.recurrent import NO_STATE, Replay, Save, StateSpec, StateWalk, recurrent
from tercel.core.errors import InvariantError
from tercel.core.step import Span, StateSlots


class RecurrentStates:
    """Holds the states, and turns each span into a `StateWalk`. `group` is the cache group's number in the pool."""

    def __init__(self, backend: Backend, group: int, layers: int, spec: StateSpec, slots: int) -> None:
        self.group = group
        self._backend = recurrent(backend)
        self.store = self._backend.make_state_store(layers, spec, slots)
        # By slot, how many tokens its state has read. A slot that no pass has written is not listed.
        self._positions: dict[int, int] = {}

    def prepare(self, spans: Sequence[Span]) -> Batch:
        """Plan a pass. It adds each run to its request's state, and leaves the trees to `commit`."""
        return self._backend.prepare_walks([self._walk(span) for span in spans], self.store)

    def commit(self, spans: Sequence[Span], paths: Sequence[Sequence[int]]) -> None:
        """Add each accepted path to its request's state."""
        replays = []
        for span, path in zip(spans, paths, strict=True):
            slots = span.states[self.group]
            root_end = span.start + span.run
            self._check(slots.live, root_end)
            replays.append(Replay(slots.live, path, self.advance(slots, root_end, len(path))))
        self._backend.replay(self.store, replays)

    def export_state(self, slot: int, out: Floats) -> None:
        self._backend.export_state(self.store, slot, out)

    def import_state(self, slot: int, data: Floats) -> None:
        self._backend.import_state(self.store, slot, data)
        self._positions.pop(slot, None)

    def source(self, slots: StateSlots, start: int) -> int:
        """The slot of the state after `start` tokens."""
        source = slots.snapshots.get(start, slots.live) if start else NO_STATE
        self._check(source, start)
        return source

    def advance(self, slots: StateSlots, start: int, tokens: int) -> list[Save]:
        """Note that a request's state reads more tokens, and return the snapshots that fall among them."""
        self._positions[slots.live] = start + tokens
        saves = saves_within(slots, start, tokens)
        self._positions |= {save.slot: start + save.tokens for save in saves}
        return saves

    def _walk(self, span: Span) -> StateWalk:
        slots = span.states[self.group]
        source = self.source(slots, span.start)
        saves = self.advance(slots, span.start, span.run)
        return StateWalk(source, slots.live, span.run, saves, span.parents, len(span.tokens) - span.run)

    def _check(self, slot: int, position: int) -> None:
        found = self._positions.get(slot, position)
        if found != position:
            raise InvariantError(f"a row at {position} would start from a recurrent state that has read {found} tokens")


def saves_within(slots: StateSlots, start: int, tokens: int) -> list[Save]:
    """The snapshots to take while a state reads so many tokens after `start`."""
    ahead = sorted(slots.snapshots.items())
    return [Save(position - start, slot) for position, slot in ahead if start < position <= start + tokens]
