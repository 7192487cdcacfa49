"""Finds, checks and loads the target model."""

from dataclasses import dataclass
from pathlib import Path

from tercel.backends.base import WeightFormat
from tercel.cache.groups import CacheGroup
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import read_config
from tercel.loader.dummy import dummy_checkpoints
from tercel.loader.eagle import head_algorithm
from tercel.loader.fingerprint import numerics_fingerprint
from tercel.loader.generation import read_generation_defaults, read_suppressed_tokens
from tercel.loader.matrix_formats import MatrixFormats, packed_size, stored_format
from tercel.loader.nextn import split_nextn
from tercel.loader.placement import Placement
from tercel.loader.preflight import find_target
from tercel.loader.progress import progress_bar
from tercel.loader.source import metadata_folder
from tercel.loader.tying import settle_tying
from tercel.loader.weights import CheckpointWeights
from tercel.models.causal_lm import CausalLM

_FORMATS: dict[str, WeightFormat] = {
    "int8": "int8",
    "int4": "int4",
    "bfloat16": "bf16",
    "float16": "f16",
    "half": "f16",
    "float32": "f32",
    "float": "f32",
}


@dataclass(frozen=True, slots=True)
class Target:
    model: CausalLM
    folder: Path  # holds the tokenizer and the chat template
    weight_bytes: int
    weight_format: str  # for people, such as "Q4_K + Q6_K"
    cache_groups: tuple[CacheGroup, ...]  # this rank's share
    end_tokens: list[int]
    suppressed_tokens: list[int]
    sampling_defaults: dict[str, float]
    fingerprint: str  # targets with equal fingerprints give the same bits


class TargetSource:
    """A target checkpoint that has been found and checked, but not yet loaded."""

    def __init__(self, config: EngineConfig, placement: Placement, progress: bool) -> None:
        self._config = config
        self._placement = placement
        self._progress = progress
        source = find_target(config, progress)
        self.folder = metadata_folder(source)
        model_config = read_config(source, config.context_length)
        self.context_length = config.context_length or model_config.context_length
        if self.context_length > model_config.context_length:
            raise LoadError(f"--context-length {self.context_length} exceeds the model's {model_config.context_length}")
        if config.load_format == "dummy":
            self.checkpoint, self.own_layer = dummy_checkpoints(source, model_config)
        else:
            self.checkpoint = Checkpoint(source)
            if head_algorithm(self.checkpoint):
                raise LoadError(f"{config.model_path} is an EAGLE head: give it as --speculative-draft-model-path")
            self.own_layer = split_nextn(self.checkpoint)
            if self.own_layer and not any(name.startswith("model.layers.") for name in self.checkpoint.tensors):
                raise LoadError(f"{config.model_path} has only an MTP layer: give it as --speculative-draft-model-path")
        self.model_config = settle_tying(self.checkpoint, model_config)
        self._end_tokens, self._sampling_defaults = read_generation_defaults(self.folder)
        self._suppressed_tokens = read_suppressed_tokens(self.folder, model_config.vocab_size)
        self._share = placement.cut(self.checkpoint, self.model_config)
        asked = _FORMATS.get(config.quantization or config.dtype)
        self.format = asked or stored_format(self._share)
        self._from_flag = asked is not None
        experts = placement.target_experts
        self.weight_bytes = packed_size(self._share, placement.backend, self.format, experts, self._from_flag)
        groups = self.model_config.cache_layout.groups
        self.cache_groups = tuple(group.shard(placement.sharding.ranks) for group in groups)

    def load(self) -> Target:
        config = self._config
        placement = self._placement
        backend = placement.backend
        with progress_bar(config.model_path, self._share, self._progress) as on_read:
            weights = CheckpointWeights(
                self._share,
                backend,
                self.format,
                on_read,
                use_cache=not config.disable_weight_cache,
                dispatcher=placement.target_experts,
                sharding=placement.sharding,
                from_flag=self._from_flag,
            )
            model = CausalLM(weights, self.model_config)
        return Target(
            model=model,
            folder=self.folder,
            weight_bytes=self.weight_bytes,
            weight_format=MatrixFormats(self._share, backend, self.format, self._from_flag).describe(),
            cache_groups=self.cache_groups,
            end_tokens=self._end_tokens,
            suppressed_tokens=self._suppressed_tokens,
            sampling_defaults=self._sampling_defaults,
            fingerprint=numerics_fingerprint(placement.digest(weights), self.model_config, self.format, backend),
        )
