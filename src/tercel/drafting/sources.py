"""From the speculation flags to a drafter. This is the one place that knows the algorithms by name."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import xxhash

from tercel.backends.base import Ints, WeightFormat
from tercel.cache.groups import CacheGroup
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.drafting.algorithms.base import Draft
from tercel.drafting.algorithms.eagle import EagleDraft
from tercel.drafting.algorithms.frozen_kv import FrozenKvDraft
from tercel.drafting.algorithms.standalone import StandaloneDraft
from tercel.loader.assistant import is_assistant, load_assistant, read_assistant_config
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import read_config
from tercel.loader.eagle import head_algorithm, load_head
from tercel.loader.eagle.loading import read_head_config
from tercel.loader.formats import load_pickled
from tercel.loader.hub import find_model, read_json
from tercel.loader.nextn import load_nextn, nextn_config, split_nextn
from tercel.loader.placement import Placement
from tercel.loader.quantization import delicate_format
from tercel.loader.tying import settle_tying
from tercel.loader.weights import CheckpointWeights, packed_size, stored_format
from tercel.models.causal_lm import CausalLM
from tercel.models.config import ModelConfig
from tercel.text.tokenizer import Tokenizer

OnRead: TypeAlias = Callable[[int], object]

_DIFFERING_TOKENS = 0.005  # the share of ids that sibling models use for special tokens of their own
# SGLang takes these two names for one another, and either for an assistant.
_ALIASES = {"EAGLE": ("NEXTN",), "NEXTN": ("EAGLE",), "FROZEN_KV_MTP": ("EAGLE", "NEXTN")}


class DraftSource(ABC):
    """A draft checkpoint that has been found and checked, but not yet loaded."""

    cache_groups: tuple[CacheGroup, ...] = ()

    def __init__(
        self, config: EngineConfig, algorithm: str, checkpoint: Checkpoint, placement: Placement, target: ModelConfig
    ) -> None:
        self.algorithm = algorithm
        self.checkpoint = checkpoint
        self._config = config
        self._backend = placement.backend
        self._dispatcher = placement.draft_experts
        self._format = self._weight_format()
        self._token_ids = _read_token_map(config.speculative_token_map, target.vocab_size)
        self.weight_bytes = packed_size(checkpoint, self._backend, self._format, self._dispatcher)
        self._inspect(target)

    def check_tokenizer(self, target_folder: Path, tokenizer: Tokenizer) -> None:  # noqa: B027 (a head has none)
        """Raise if the draft has a tokenizer of its own, and it is not the target's."""

    def fingerprint(self) -> str:
        """Drafts with equal fingerprints write the same KV. This reads every tensor."""
        settings = read_json(self.checkpoint.folder / "config.json")
        digest = xxhash.xxh3_64(json.dumps([self._format, settings], sort_keys=True).encode())
        for name, tensor in sorted(self.checkpoint.tensors.items()):
            digest.update(name.encode() + tensor.read().tobytes())
        return f"{self.algorithm} {digest.hexdigest()}"

    @abstractmethod
    def load(self, target: CausalLM, checkpoint: Checkpoint, on_read: OnRead) -> Draft:
        """`checkpoint` is the target's."""

    @abstractmethod
    def _inspect(self, target: ModelConfig) -> None:
        """Check what can be checked without the weights, and work out `cache_groups`."""

    def _count_borrowed_head(self, target: ModelConfig) -> None:
        outputs = target.vocab_size if self._token_ids is None else len(self._token_ids)
        self.weight_bytes += self._backend.matrix_bytes(outputs, target.hidden_size, delicate_format(self._format))

    def _weights(self, on_read: OnRead) -> CheckpointWeights:
        use_cache = not self._config.disable_weight_cache
        return CheckpointWeights(self.checkpoint, self._backend, self._format, on_read, use_cache, self._dispatcher)

    def _weight_format(self) -> WeightFormat:
        formats: dict[str, WeightFormat] = {"int8": "int8", "int4": "int4"}
        if self._config.device == "torch":  # it has only floats, and the default must not stop it
            del formats["int8"]
        return formats.get(self._config.speculative_draft_model_quantization) or stored_format(self.checkpoint)


class _Standalone(DraftSource):
    def _inspect(self, target: ModelConfig) -> None:
        self._model_config = settle_tying(self.checkpoint, read_config(self.checkpoint.folder))
        self._target_vocab_size = target.vocab_size
        self.cache_groups = tuple(replace(group, lazy=True) for group in self._model_config.cache_layout.groups)

    def check_tokenizer(self, target_folder: Path, tokenizer: Tokenizer) -> None:
        """Of a model without a tokenizer, only the size of its vocabulary tells."""
        theirs = self.checkpoint.folder / "tokenizer.json"
        ours = target_folder / "tokenizer.json"
        if theirs.exists() and theirs.read_bytes() == ours.read_bytes():
            return
        wanted = tokenizer.vocabulary()
        differing = abs(self._model_config.vocab_size - self._target_vocab_size)
        if theirs.exists():
            found = Tokenizer(self.checkpoint.folder).vocabulary()
            differing = sum(found.get(token) != index for token, index in wanted.items())
        if differing > _DIFFERING_TOKENS * len(wanted):
            raise LoadError(
                f"the draft {self._config.speculative_draft_model_path} has another tokenizer than the target: "
                f"{differing} of {len(wanted)} tokens differ"
            )

    def load(self, target: CausalLM, checkpoint: Checkpoint, on_read: OnRead) -> Draft:
        token_ids = self._token_ids
        own_size = self._model_config.vocab_size
        if token_ids is not None:
            token_ids = token_ids[token_ids < own_size]
        elif own_size > target.vocab_size:  # padded further than the target's
            token_ids = np.arange(target.vocab_size, dtype=np.int32)
        weights = self._weights(on_read)
        model = CausalLM(weights, self._model_config, token_ids)
        weights.finish()
        return StandaloneDraft(model, self.weight_bytes)


class _Eagle(DraftSource):
    def _inspect(self, target: ModelConfig) -> None:
        self.cache_groups = read_head_config(self.checkpoint, target).cache_layout.groups
        if not any(key.endswith("lm_head.weight") for key in self.checkpoint.tensors):
            self._count_borrowed_head(target)

    def load(self, target: CausalLM, checkpoint: Checkpoint, on_read: OnRead) -> Draft:
        head = load_head(self.checkpoint, self._format, target, checkpoint, self._token_ids, self._dispatcher)
        features = np.zeros((1, len(head.taps) * target.config.hidden_size), np.float32)
        width = self._backend.to_numpy(head.fuse(self._backend.from_numpy(features))).shape[1]
        return EagleDraft(head, self.weight_bytes, width)


class _Nextn(DraftSource):
    def _inspect(self, target: ModelConfig) -> None:
        self.cache_groups = nextn_config(target).cache_layout.groups
        self._count_borrowed_head(target)

    def load(self, target: CausalLM, checkpoint: Checkpoint, on_read: OnRead) -> Draft:
        head = load_nextn(self._weights(on_read), target, checkpoint, self._token_ids)
        return EagleDraft(head, self.weight_bytes, target.config.hidden_size)


class _Assistant(DraftSource):
    def _inspect(self, target: ModelConfig) -> None:
        self._assistant_config = read_assistant_config(self.checkpoint.folder, target)

    def load(self, target: CausalLM, checkpoint: Checkpoint, on_read: OnRead) -> Draft:
        head = load_assistant(self._weights(on_read), self._assistant_config, target, self._token_ids)
        return FrozenKvDraft(head, self.weight_bytes, head.taps, target.config.hidden_size)


_SOURCES: dict[str, type[DraftSource]] = {
    "STANDALONE": _Standalone,
    "EAGLE": _Eagle,
    "EAGLE3": _Eagle,
    "NEXTN": _Nextn,
    "FROZEN_KV_MTP": _Assistant,
}


def find_draft(
    config: EngineConfig, placement: Placement, target: ModelConfig, own_layer: Checkpoint | None, progress: bool
) -> DraftSource | None:
    """`own_layer` is the NEXTN layer of the target's checkpoint."""
    name = config.speculative_draft_model_path
    asked = config.speculative_algorithm
    if asked == "NONE":
        return None
    if name is not None:
        folder = find_model(name, config.speculative_draft_model_revision, config.download_dir, progress, is_draft=True)
        algorithm, checkpoint = _identify(Checkpoint(folder), asked)
        if not _answers_to(algorithm, asked):
            raise LoadError(f"--speculative-algorithm is {asked}, but {name} is a draft for {algorithm}")
        return _SOURCES[algorithm](config, algorithm, checkpoint, placement, target)
    if own_layer and _answers_to("NEXTN", asked):
        return _Nextn(config, "NEXTN", own_layer, placement, target)
    if asked not in (None, "NGRAM"):
        reason = f": {config.model_path} has no NEXTN layer" if asked == "NEXTN" else ""
        raise LoadError(f"--speculative-algorithm {asked} needs --speculative-draft-model-path{reason}")
    if config.speculative_token_map:
        raise LoadError("--speculative-token-map needs --speculative-draft-model-path")
    return None


def _identify(checkpoint: Checkpoint, asked: str | None) -> tuple[str, Checkpoint]:
    """The algorithm, and the tensors that it needs. A whole model with a NEXTN layer can draft in two ways."""
    if (layer := split_nextn(checkpoint)) and asked != "STANDALONE":
        return "NEXTN", layer
    return "FROZEN_KV_MTP" if is_assistant(checkpoint) else head_algorithm(checkpoint) or "STANDALONE", checkpoint


def _answers_to(algorithm: str, asked: str | None) -> bool:
    return asked in (None, algorithm, *_ALIASES.get(algorithm, ()))


def _read_token_map(name: str | None, vocab_size: int) -> Ints | None:
    """A list of token ids, as JSON or as torch saved it."""
    if name is None:
        return None
    path = Path(name)
    if not path.is_file():
        raise LoadError(f"--speculative-token-map {name} is not a file")
    try:
        ids = np.asarray(json.loads(path.read_bytes()) if path.suffix.lower() == ".json" else load_pickled(path))
    except (ValueError, TypeError) as error:
        raise LoadError(f"{name} is not a list of token ids: {error}") from error
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or not len(ids):
        raise LoadError(f"{name} is not a list of token ids")
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise LoadError(f"{name} has a token id outside the vocabulary of {vocab_size}")
    return np.unique(ids).astype(np.int32)
