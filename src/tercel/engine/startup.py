"""From flags to a running engine loop. Everything that can be checked is checked before weights are read."""

import dataclasses
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import xxhash

from tercel import __version__
from tercel.backends import create_backend
from tercel.backends.base import WeightFormat
from tercel.cache.pool import PagePool
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.core.info import EngineInfo
from tercel.drafting.base import Drafter
from tercel.drafting.costs import Clock, measure_costs
from tercel.drafting.lookup import GrammarDrafter, LookupDrafter
from tercel.drafting.planner import Planner
from tercel.drafting.shape import DraftShape
from tercel.drafting.speculator import Speculator
from tercel.engine.draft_source import find_draft
from tercel.engine.loop import EngineLoop
from tercel.engine.memory import pool_pages
from tercel.engine.runner import Runner
from tercel.models.base import Model
from tercel.models.causal_lm import CausalLM
from tercel.models.checkpoint import Checkpoint
from tercel.models.config import read_config, read_generation_defaults
from tercel.models.hub import find_model
from tercel.models.weights import CheckpointWeights, packed_size, stored_format
from tercel.scheduling.scheduler import Scheduler
from tercel.text.tokenizer import Tokenizer

_FORMATS: dict[str, WeightFormat] = {
    "int8": "int8",
    "int4": "int4",
    "bfloat16": "bf16",
    "float16": "f16",
    "half": "f16",
    "float32": "f32",
    "float": "f32",
}


def start_engine(config: EngineConfig, progress: bool = False, observer: Drafter | None = None) -> EngineLoop:
    """An `observer` is a drafter that only watches, as training does to collect hidden states."""
    if config.dp_size > 1:
        raise LoadError("--dp-size is not supported here: only `tercel serve` starts replicas")
    shape = DraftShape.from_config(config)
    if config.kv_events_config is not None:
        from tercel.engine.events_config import read_events_config

        read_events_config(config.kv_events_config)
    folder = find_model(config.model_path, config.revision, config.download_dir, progress)
    model_config = read_config(folder)
    context_length = config.context_length or model_config.context_length
    if context_length > model_config.context_length:
        raise LoadError(f"--context-length {context_length} exceeds the model's {model_config.context_length}")
    checkpoint, tokenizer = Checkpoint(folder), Tokenizer(folder)
    end_tokens, sampling_defaults = read_generation_defaults(folder)
    backend = create_backend(config.device, config.threads)
    fmt = _FORMATS.get(config.quantization or config.dtype) or stored_format(checkpoint)
    weight_bytes = packed_size(checkpoint, backend, fmt)
    draft = find_draft(config, backend, model_config, progress)
    if draft:
        draft.check_tokenizer(folder, tokenizer)
    pages = pool_pages(
        config,
        context_length,
        weight_bytes + (draft.weight_bytes if draft else 0),
        model_config.kv_bytes_per_token + (draft.kv_bytes_per_token if draft else 0),
    )

    with _progress_bar(config.model_path, checkpoint, progress) as on_read:
        weights = CheckpointWeights(checkpoint, backend, fmt, on_read, not config.disable_weight_cache)
        model = CausalLM(weights, model_config)
        weights_digest = weights.finish("lm_head.weight")
    model.allocate_kv(pages, config.page_size)
    drafter = observer
    if draft:
        with _progress_bar(f"the {draft.algorithm} draft", draft.checkpoint, progress) as on_read:
            drafter = draft.load(model, checkpoint, pages, time.perf_counter, on_read)

    numerics = (weights_digest, model_config, config.device, backend.instruction_set, __version__)
    info = EngineInfo(
        config=dataclasses.replace(
            config,
            threads=backend.threads,
            context_length=context_length,
            max_total_tokens=pages * config.page_size,
            speculative_algorithm=draft.algorithm if draft else config.speculative_algorithm or "NGRAM",
        ),
        model_folder=str(folder),
        architecture=model_config.architecture,
        model_type=model_config.family,
        vocab_size=model_config.vocab_size,
        eos_token_ids=sorted(
            {end for end in (*end_tokens, tokenizer.eos_token_id) if end is not None and 0 <= end < model.vocab_size}
        ),
        sampling_defaults=sampling_defaults,
        context_length=context_length,
        max_total_tokens=pages * config.page_size,
        instruction_set=backend.instruction_set,
        numerics_fingerprint=xxhash.xxh3_64_hexdigest(repr(numerics).encode()),
    )
    return assemble(info, tokenizer, model, weight_bytes, drafter, shape, time.perf_counter)


def assemble(
    info: EngineInfo,
    tokenizer: Tokenizer,
    model: Model,
    weight_bytes: int,
    drafter: Drafter | None,
    shape: DraftShape,
    clock: Clock,
) -> EngineLoop:
    """Join loaded models into a loop."""
    config = info.config
    drafters: Sequence[Drafter] = [drafter] if drafter else []
    planner = None
    if config.speculative_algorithm != "NONE":
        # With a fixed shape, a draft model is measured alone.
        if config.speculative_adaptive or drafter is None:
            drafters = [GrammarDrafter(), LookupDrafter(), *drafters]
        if config.speculative_adaptive:
            planner = Planner(shape, measure_costs(model, config.page_size, weight_bytes, clock))
    speculator = Speculator(drafters, shape, planner, clock)
    pages = info.max_total_tokens // config.page_size
    pool = PagePool(pages, config.page_size, speculator.needs.keys, reuse=not config.disable_radix_cache)
    info.key_lookahead = pool.keys.lookahead
    scheduler = Scheduler(
        pool,
        config.max_running_requests,
        chunk_size=config.chunked_prefill_size if config.chunked_prefill_size > 0 else sys.maxsize,
        conservativeness=config.schedule_conservativeness,
        draft_window=0 if config.speculative_algorithm == "NONE" else speculator.window,
    )
    loop = EngineLoop(info, tokenizer, scheduler, Runner(model, speculator, pool, clock))
    if config.kv_events_config is not None:
        from tercel.engine.events import EventPublisher
        from tercel.engine.events_config import read_events_config

        if events := read_events_config(config.kv_events_config):
            loop.publisher = EventPublisher(events, pool)
            info.kv_events = loop.publisher.describe()
    return loop


@contextmanager
def _progress_bar(name: str, checkpoint: Checkpoint, shown: bool) -> Iterator[Callable[[int], object]]:
    if not shown:
        yield lambda elements: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True)) as bar:
        task = bar.add_task(f"Loading {escape(name)}", total=checkpoint.elements)
        yield lambda elements: bar.advance(task, elements)
        bar.update(task, completed=checkpoint.elements)
