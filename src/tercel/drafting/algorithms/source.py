"""How an algorithm finds, checks and loads its checkpoint."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import xxhash

from tercel.backends.base import Ints, WeightFormat
from tercel.cache.groups import CacheGroup
from tercel.core.algorithms import Algorithm
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.drafting.algorithms.base import LoadedDraft
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.formats import load_pickled
from tercel.loader.hub import find_file
from tercel.loader.matrix_formats import packed_size, stored_format
from tercel.loader.placement import Placement
from tercel.loader.quantization import head_format
from tercel.loader.source import read_settings
from tercel.loader.weights import CheckpointWeights
from tercel.models.causal_lm import CausalLM
from tercel.models.config import ModelConfig
from tercel.text.tokenizer import Tokenizer

OnRead: TypeAlias = Callable[[int], object]  # called with the number of bytes of each read, to show progress


class Recognised(NamedTuple):
    algorithm: Algorithm
    checkpoint: Checkpoint  # with the tensors that the algorithm needs


class DraftSource(ABC):
    """A draft checkpoint that has been found and checked, but not yet loaded."""

    def __init__(self, config: EngineConfig, found: Recognised, placement: Placement, target: ModelConfig) -> None:
        self.algorithm = found.algorithm
        self.checkpoint = found.checkpoint
        self._config = config
        self._backend = placement.backend
        self._dispatcher = placement.draft_experts
        self._format = self._weight_format()
        self._token_ids = _read_token_map(config, target.vocab_size)
        self.weight_bytes = packed_size(self.checkpoint, self._backend, self._format, self._dispatcher)
        self.cache_groups = tuple(replace(group, lazy=self.algorithm.lazy_cache) for group in self._inspect(target))

    @staticmethod
    @abstractmethod
    def recognise(checkpoint: Checkpoint, asked: str | None, target: ModelConfig) -> Recognised | None:
        """Say what the checkpoint is, if this class loads it. `asked` is --speculative-algorithm."""

    def check_tokenizer(self, target_folder: Path, tokenizer: Tokenizer) -> None:  # noqa: B027 (a head has none)
        """Raise if the draft has a tokenizer of its own, and that is not the target's."""

    def fingerprint(self) -> str:
        """Hash every tensor. Drafts with equal fingerprints write the same KV."""
        settings = read_settings(self.checkpoint.path)
        digest = xxhash.xxh3_64(json.dumps([self._format, settings], sort_keys=True).encode())
        for name, tensor in sorted(self.checkpoint.tensors.items()):
            digest.update(name.encode() + tensor.read().tobytes())
        return f"{self.algorithm.name} {digest.hexdigest()}"

    @abstractmethod
    def load(self, target: CausalLM, target_checkpoint: Checkpoint, on_read: OnRead) -> LoadedDraft:
        """Read the weights. `target_checkpoint` has the tensors that a head may borrow."""

    @abstractmethod
    def _inspect(self, target: ModelConfig) -> Sequence[CacheGroup]:
        """Check what can be checked without the weights, and return the draft's cache groups."""

    def _count_borrowed_head(self, target: ModelConfig) -> None:
        """Count the draft's own copy of the target's LM head in `weight_bytes`."""
        outputs = target.vocab_size if self._token_ids is None else len(self._token_ids)
        self.weight_bytes += self._backend.matrix_bytes(outputs, target.hidden_size, head_format(self._format))

    def _weights(self, on_read: OnRead) -> CheckpointWeights:
        use_cache = not self._config.disable_weight_cache
        return CheckpointWeights(self.checkpoint, self._backend, self._format, on_read, use_cache, self._dispatcher)

    def _weight_format(self) -> WeightFormat:
        formats: dict[str, WeightFormat] = {"int8": "int8", "int4": "int4"}
        if self._config.device == "torch":  # that backend has only floats, and int8 is merely the default
            del formats["int8"]
        return formats.get(self._config.speculative_draft_model_quantization) or stored_format(self.checkpoint)


def _read_token_map(config: EngineConfig, vocab_size: int) -> Ints | None:
    """Read a list of token ids, as JSON or as torch saved it."""
    name = config.speculative_token_map
    if name is None:
        return None
    try:
        path = find_file(name, config.download_dir)
    except LoadError as error:
        raise LoadError(f"--speculative-token-map {error}") from error
    try:
        ids = np.asarray(json.loads(path.read_bytes()) if path.suffix.lower() == ".json" else load_pickled(path))
    except (ValueError, TypeError) as error:
        raise LoadError(f"{name} is not a list of token ids: {error}") from error
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or not len(ids):
        raise LoadError(f"{name} is not a list of token ids")
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise LoadError(f"{name} has a token id outside the vocabulary of {vocab_size}")
    return np.unique(ids).astype(np.int32)
