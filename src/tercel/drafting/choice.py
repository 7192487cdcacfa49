"""Which drafters Tercel tries where the flags name none, in which order, and what it advises."""

import logging
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from tercel.core.config import AUTO_DRAFT, EngineConfig
from tercel.core.errors import LoadError
from tercel.drafting.algorithms.eagle import NEXTN
from tercel.drafting.algorithms.source import DraftSource
from tercel.drafting.sources import answers_to
from tercel.loader.eagle.trained import trained_heads
from tercel.loader.hub import is_draft_cached
from tercel.loader.known_drafts import KnownDraft, known_draft
from tercel.loader.target import TargetSource

OWN_LAYER = "the checkpoint's own draft layer"
OWN_COPY = "the model's own int4 copy"


class Candidate(NamedTuple):
    path: str | None  # as for --speculative-draft-model-path; None for the checkpoint's own layer
    reason: str


def may_choose(config: EngineConfig, target: TargetSource) -> bool:
    """Whether this engine may try one drafter after another, until one loads.

    It may not with several ranks, which must all make the same choice; on a GPU, whose pool is sized only after its
    graphs; with dummy weights, which match no draft; or with flags that describe one drafter or force it to draft.
    Nor may an engine that does not search the machine skip its own layer or a known draft.
    """
    wants_known = config.speculative_draft_model_path == AUTO_DRAFT and known_draft(config.model_path)
    if not _searches(config) and (target.own_layer or wants_known):
        return False  # without that draft, this worker would differ from its peers
    describes_a_drafter = (
        config.speculative_algorithm
        or config.named_draft is not None
        or config.speculative_draft_model_revision
        or config.speculative_token_map
        or config.speculative_dspark_block_size
        or not config.speculative_adaptive
    )
    return not describes_a_drafter and config.device == "cpu" and config.ranks == 1 and config.load_format != "dummy"


def candidates(config: EngineConfig, target: TargetSource) -> Iterator[Candidate]:
    """The checkpoints that could draft, best first."""
    if target.own_layer:
        yield Candidate(None, OWN_LAYER)
    if _searches(config):
        for head in trained_heads(target.checkpoint):
            yield Candidate(str(head), "a head that was trained for this model on this machine")
    if known := known_draft(config.model_path):
        if config.speculative_draft_model_path == AUTO_DRAFT:
            yield Candidate(known.name, f"the known draft for {known.model}")
        elif _searches(config) and is_draft_cached(known.name, config.download_dir):
            yield Candidate(known.name, f"the known draft for {known.model}, which is already downloaded")
    elif config.speculative_draft_model_path == AUTO_DRAFT:
        _warn_of_no_draft(config)


def name_known_draft(config: EngineConfig, target: TargetSource) -> EngineConfig:
    """Replace the draft path `auto` with the known draft's name, or None. This is for when `may_choose` is false."""
    if config.speculative_draft_model_path != AUTO_DRAFT:
        return config
    asked = config.speculative_algorithm
    name = None
    if config.algorithm.speculates and not (target.own_layer and answers_to(NEXTN, asked)):
        known = _usable_known_draft(config)
        if known and answers_to(known.algorithm, asked):
            name = known.name
        elif asked:
            raise LoadError(f"--speculative-draft-model-path auto knows no {asked} draft for {config.model_path}")
        else:
            _warn_of_no_draft(config)
    return replace(config, speculative_draft_model_path=name)


def fixed_reason(config: EngineConfig, draft: DraftSource | None) -> str | None:
    """The `drafter_reason` for when `may_choose` is false. It is None if a flag names the drafter."""
    if config.speculative_algorithm or config.named_draft is not None:
        return None
    if draft is None:
        return "lookup alone, since with these flags or this device Tercel does not look for a draft"
    return OWN_LAYER if draft.algorithm is NEXTN else "the known draft for this model"


def advice(config: EngineConfig, target: TargetSource, skipped: Collection[str | None] = ()) -> str | None:
    """How to get a better drafter than lookup or the int4 copy. `skipped` has the candidates that failed."""
    if config.speculative_algorithm or config.load_format == "dummy":
        return None
    heads = [str(head) for head in trained_heads(target.checkpoint)]
    known = _usable_known_draft(config)
    if heads and heads[0] not in skipped:
        return f"--speculative-draft-model-path {shlex.quote(heads[0])} uses the head that was trained for this model"
    if known and known.name not in skipped:
        return f"--speculative-draft-model-path auto uses {known.name}, and downloads it if need be"
    if heads or known:
        return None  # a warning has said what is wrong
    return f"`tercel train {shlex.quote(config.model_path)}` makes a draft head for this model"


@contextmanager
def skip_on_failure(drafter: str) -> Iterator[None]:
    """Turn any error into a warning. No flag asked for this drafter, so the engine serves without it."""
    try:
        yield
    except Exception as error:
        logging.getLogger("tercel").warning("Not drafting with %s: %s", drafter, str(error) or type(error).__name__)


def _searches(config: EngineConfig) -> bool:
    """Whether to look on this machine for drafts. Prefill and decode workers do not, since theirs must be equal."""
    return not config.disable_draft_search and config.disaggregation_mode == "null"


def _usable_known_draft(config: EngineConfig) -> KnownDraft | None:
    known = known_draft(config.model_path)
    return None if known and known.algorithm.drafts_blocks and config.ranks > 1 else known


def _warn_of_no_draft(config: EngineConfig) -> None:
    logging.getLogger("tercel").warning(
        "--speculative-draft-model-path auto knows no draft for %s that can run here", config.model_path
    )
