"""From flags to loaded models. Everything that can be checked is checked before weights are read."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import xxhash

from tercel import __version__
from tercel.backends.base import WeightFormat
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.core.info import EngineInfo
from tercel.drafting.sources import Draft, find_draft
from tercel.loader.dummy import DummyCheckpoint
from tercel.loader.placement import Placement
from tercel.models.base import Model
from tercel.models.checkpoint import Checkpoint
from tercel.models.config import read_config, read_generation_defaults
from tercel.models.eagle import head_algorithm
from tercel.models.hub import find_model
from tercel.models.nextn import split_nextn
from tercel.models.tying import settle_tying
from tercel.models.weights import CheckpointWeights, packed_size, stored_format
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


@dataclass(slots=True)
class Models:
    info: EngineInfo
    tokenizer: Tokenizer
    target: Model
    weight_bytes: int
    draft: Draft | None


def load_models(config: EngineConfig, placement: Placement, progress: bool) -> Models:
    try:
        return _load(config, placement, progress)
    except MemoryError:  # under a limit that `available_memory` does not see, such as `ulimit -v`
        raise LoadError(
            "too little memory: the system gave no more; lower --max-total-tokens, or try --quantization"
        ) from None


def _load(config: EngineConfig, placement: Placement, progress: bool) -> Models:
    folder = find_model(config.model_path, config.revision, config.download_dir, progress)
    model_config = read_config(folder)
    context_length = config.context_length or model_config.context_length
    if context_length > model_config.context_length:
        raise LoadError(f"--context-length {context_length} exceeds the model's {model_config.context_length}")
    reader = DummyCheckpoint if config.load_format == "dummy" else Checkpoint
    whole = reader(folder)
    if head_algorithm(whole):
        raise LoadError(f"{config.model_path} is an EAGLE head: give it as --speculative-draft-model-path")
    tokenizer = Tokenizer(folder)
    own_layer = split_nextn(whole)
    model_config = settle_tying(whole, model_config)
    end_tokens, sampling_defaults = read_generation_defaults(folder)
    backend = placement.backend
    checkpoint = placement.cut(whole, model_config)
    fmt = _FORMATS.get(config.quantization or config.dtype) or stored_format(checkpoint)
    weight_bytes = packed_size(checkpoint, backend, fmt, placement.target_experts)
    source = find_draft(config, placement, model_config, own_layer, progress)
    if source:
        source.check_tokenizer(folder, tokenizer)
    pages = placement.pool_pages(
        config,
        context_length,
        weight_bytes + (source.weight_bytes if source else 0),
        model_config.kv_bytes_per_token // placement.kv_shards + (source.kv_bytes_per_token if source else 0),
    )

    with _progress_bar(config.model_path, checkpoint, progress) as on_read:
        weights = CheckpointWeights(checkpoint, backend, fmt, on_read, not config.disable_weight_cache)
        weights.dispatcher = placement.target_experts
        model = placement.build_target(weights, model_config, pages, config.page_size)
    weights_digest = placement.digest(weights)
    draft = None
    if source:
        with _progress_bar(f"the {source.algorithm} draft", source.checkpoint, progress) as on_read:
            draft = source.load(model, whole, on_read)
        draft.model.allocate_kv(pages, config.page_size)

    numerics = (weights_digest, model_config, config.device, backend.instruction_set, __version__)
    info = EngineInfo(
        config=dataclasses.replace(
            config,
            threads=backend.threads,
            context_length=context_length,
            max_total_tokens=pages * config.page_size,
            speculative_algorithm=source.algorithm if source else config.speculative_algorithm or "NGRAM",
            speculative_draft_model_path=config.speculative_draft_model_path or (config.model_path if source else None),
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
    if source and config.disaggregation_mode != "null":
        info.draft_fingerprint = source.fingerprint()
    return Models(info, tokenizer, model, weight_bytes, draft)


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
