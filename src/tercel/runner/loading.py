"""Loads what a runner runs: the target, its draft and its tokenizer."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tercel.cache.shape import PoolShape
from tercel.cache.store import CacheStore
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.core.info import EngineInfo
from tercel.drafting import choice
from tercel.drafting.algorithms.base import LoadedDraft
from tercel.drafting.algorithms.source import DraftSource
from tercel.drafting.sources import find_draft
from tercel.loader.draft_budget import DraftBudget
from tercel.loader.int4_copy import Int4Copy, copy_can_pay
from tercel.loader.placement import Placement
from tercel.loader.progress import progress_bar
from tercel.loader.target import Target, TargetSource
from tercel.models.base import Model
from tercel.models.executor import Executor
from tercel.text.tokenizer import Tokenizer


class Executors(NamedTuple):
    target: Executor[Model]
    draft: Executor[Model] | None

    @property
    def stores(self) -> list[CacheStore]:
        return [executor.store for executor in self if executor]


@dataclass(frozen=True, slots=True)
class Models:
    """The loaded models, before the pool has its memory."""

    config: EngineConfig  # with every automatic value resolved, except the pool's size
    tokenizer: Tokenizer
    target: Target
    pool_shape: PoolShape  # what the placement found room for
    draft: LoadedDraft | None = None
    draft_fingerprint: str = "none"
    copy: Int4Copy | None = None  # in place of a draft; it has no cache groups
    drafter_reason: str | None = None
    drafter_advice: str | None = None

    def allocate(self, shape: PoolShape) -> Executors:
        """Give each model the store of its cache groups."""
        backend = self.target.model.backend
        targets = range(len(self.target.cache_groups))
        target = Executor(self.target.model, CacheStore(backend, shape, targets))
        if self.draft is None:
            return Executors(target, None)
        drafts = range(targets.stop, targets.stop + len(self.draft.model.cache_layout.groups))
        # A draft that keeps nothing reads the target's KV.
        store = CacheStore(backend, shape, drafts) if drafts else target.store
        return Executors(target, Executor(self.draft.model, store))

    def describe(self, shape: PoolShape) -> EngineInfo:
        """Return the info of an engine that has these models, and a pool of this shape."""
        config = self.config
        target = self.target
        model = target.model
        ends = {*target.end_tokens, self.tokenizer.eos_token_id}
        assert config.context_length
        return EngineInfo(
            config=replace(config, max_total_tokens=shape.tokens, max_mamba_cache_size=shape.states or None),
            model_folder=str(target.folder),
            architecture=model.config.architecture,
            model_type=model.config.model_type,
            vocab_size=model.vocab_size,
            eos_token_ids=sorted(end for end in ends if end is not None and 0 <= end < model.vocab_size),
            sampling_defaults=target.sampling_defaults,
            context_length=config.context_length,
            max_total_tokens=shape.tokens,
            instruction_set=model.backend.instruction_set,
            numerics_fingerprint=target.fingerprint,
            key_lookahead=config.algorithm.key_lookahead,
            draft_fingerprint=self.draft_fingerprint,
            suppressed_tokens=target.suppressed_tokens,
            weight_format=target.weight_format,
            drafter_reason=self.drafter_reason,
            drafter_advice=self.drafter_advice,
        )


def load_models(config: EngineConfig, placement: Placement, progress: bool) -> Models:
    source = TargetSource(config, placement, progress)
    loader = _Loader(config, source, placement, progress)
    return loader.with_best_drafter() if choice.may_choose(config, source) else loader.as_flags_say()


class _Loader:
    def __init__(self, config: EngineConfig, source: TargetSource, placement: Placement, progress: bool) -> None:
        self._placement = placement
        self._progress = progress
        self._source = source
        self._tokenizer = Tokenizer(self._source.folder)
        self._config = replace(config, threads=placement.backend.threads, context_length=self._source.context_length)

    def as_flags_say(self) -> Models:
        """Load the target and the draft that the flags name. A bad draft is an error, and is checked before loading."""
        source = self._source
        config = choice.name_known_draft(self._config, source)
        draft = self._find_draft(config)
        algorithm = draft.algorithm if draft else config.algorithm
        if config.speculative_dspark_block_size and algorithm.name != "DSPARK":
            raise LoadError(f"--speculative-dspark-block-size needs a DSPARK draft, not {algorithm.name}")
        groups = source.cache_groups + (draft.cache_groups if draft else ())
        pool = self._placement.size_pool(config, groups, source.weight_bytes + (draft.weight_bytes if draft else 0))
        models = replace(self._load_target(config, pool), drafter_reason=choice.fixed_reason(self._config, draft))
        if draft:
            return self._add_draft(models, draft, config.speculative_draft_model_path)
        return replace(models, drafter_advice=choice.advice(config, source))

    def with_best_drafter(self) -> Models:
        """Take the first candidate that loads and fits, or else the int4 copy, or else only lookup."""
        source = self._source
        config = replace(self._config, speculative_draft_model_path=None)
        budget = DraftBudget(config, source.cache_groups, source.weight_bytes)
        models = self._load_target(config, budget.plain_pool)
        skipped: list[str | None] = []
        for path, reason in choice.candidates(self._config, source):
            with choice.skip_on_failure(path or choice.OWN_LAYER):
                draft = self._find_draft(replace(config, speculative_draft_model_path=path))
                assert draft
                # The checkpoint's own draft layer may shorten the longest request, as its other layers do.
                size_pool = budget.pool_with_same_room if path else budget.pool_beside
                pool = size_pool(draft.cache_groups, draft.weight_bytes)
                return self._add_draft(replace(models, pool_shape=pool, drafter_reason=reason), draft, path)
            skipped.append(path)
        models = replace(models, drafter_advice=choice.advice(config, source, skipped))
        if copy_can_pay(source) and config.disaggregation_mode != "prefill":  # a prefill worker never drafts
            with choice.skip_on_failure(choice.OWN_COPY):
                return self._add_copy(models, budget)
        return replace(models, drafter_reason="lookup alone, since no draft model is at hand")

    def _find_draft(self, config: EngineConfig) -> DraftSource | None:
        source = self._source
        draft = find_draft(config, self._placement, source.model_config, source.own_layer, self._progress)
        if draft:
            draft.check_tokenizer(source.folder, self._tokenizer)
        return draft

    def _load_target(self, config: EngineConfig, pool: PoolShape) -> Models:
        config = replace(config, speculative_algorithm=config.algorithm.name)
        return Models(config, self._tokenizer, self._source.load(), pool)

    def _add_draft(self, models: Models, source: DraftSource, path: str | None) -> Models:
        name = source.algorithm.name
        with progress_bar(f"the {name} draft", source.checkpoint, self._progress) as on_read:
            draft = source.load(models.target.model, self._source.checkpoint, on_read)
        path = path or models.config.model_path
        config = replace(models.config, speculative_algorithm=name, speculative_draft_model_path=path)
        # The draft's fingerprint reads every tensor again, and is needed only where KV leaves the process.
        shares_kv = config.disaggregation_mode != "null" or config.prompt_cache_dir
        fingerprint = source.fingerprint() if shares_kv else "none"
        return replace(models, config=config, draft=draft, draft_fingerprint=fingerprint)

    def _add_copy(self, models: Models, budget: DraftBudget) -> Models:
        copy = Int4Copy(models.config, self._source, self._placement.backend)
        pool = budget.pool_with_same_room((), copy.peak_bytes)
        config = replace(
            models.config,
            speculative_algorithm="STANDALONE",
            speculative_draft_model_path=models.config.model_path,
            speculative_draft_model_quantization="int4",
        )
        reason = f"{choice.OWN_COPY}, since no other draft is at hand. Unless it is cached, it is made in spare time"
        return replace(models, config=config, copy=copy, pool_shape=pool, drafter_reason=reason)
