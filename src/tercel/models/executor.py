"""A model joined to the store that holds its cache."""

from collections.abc import Sequence
from typing import Generic, TypeVar

from tercel.cache.shape import PoolShape
from tercel.cache.store import CacheStore
from tercel.core.step import ModelInput, Span
from tercel.models.base import Model, StepOutput

AnyModel = TypeVar("AnyModel", bound=Model, covariant=True)


class Executor(Generic[AnyModel]):
    """Runs a model's passes. Every pass and commit goes through here, so that ranks can take them in lock-step."""

    def __init__(self, model: AnyModel, store: CacheStore) -> None:
        self.model = model
        self.store = store

    @classmethod
    def alone(cls, model: Model, pages: int, page_size: int, states: int | None = None) -> "Executor[Model]":
        """A model outside an engine, with this many pages in each cache group, and by default as many states."""
        groups = model.cache_layout.groups
        sizes = tuple((states or pages) if group.recurrent else pages for group in groups)
        shape = PoolShape(groups, sizes, page_size)
        return Executor(model, CacheStore(model.backend, shape, range(len(groups))))

    def forward(self, step: ModelInput) -> StepOutput:
        """Run the step, which writes the KV of every row."""
        return self.model.forward(step, self.store.prepare(step))

    def commit(self, spans: Sequence[Span], paths: Sequence[Sequence[int]]) -> None:
        """Make each span's run and its accepted path part of its prefix, as `CacheStore.commit` does."""
        self.store.commit(spans, paths)
