"""From the speculation flags to a drafter. This is the one place that knows the algorithms by name."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
import xxhash

from tercel.backends.base import KV_BYTES, Ints, WeightFormat
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.drafting.base import Drafter
from tercel.drafting.costs import Clock, measure_costs
from tercel.drafting.eagle import EagleDrafter
from tercel.drafting.shape import DraftShape
from tercel.drafting.standalone import StandaloneDrafter
from tercel.engine.placement import Placement
from tercel.models.base import FeatureHead, Model
from tercel.models.causal_lm import CausalLM
from tercel.models.checkpoint import Checkpoint, load_pickled
from tercel.models.config import ModelConfig, read_config
from tercel.models.eagle import head_algorithm, load_head
from tercel.models.hub import find_model, read_json
from tercel.models.weights import CheckpointWeights, packed_size, stored_format
from tercel.text.tokenizer import Tokenizer

_DIFFERING_TOKENS = 0.005  # the share of ids that sibling models use for special tokens of their own


@dataclass(slots=True)
class Draft:
    model: Model
    weight_bytes: int
    state_width: int | None = None  # of a head that reads hidden states

    def make_drafter(self, shape: DraftShape, page_size: int, clock: Clock) -> Drafter:
        costs = measure_costs(self.model, page_size, self.weight_bytes, clock, self.state_width)
        if self.state_width is None:
            return StandaloneDrafter(self.model, shape, costs, clock)
        return EagleDrafter(cast(FeatureHead, self.model), self.state_width, shape, costs, clock)


class DraftSource:
    """A draft checkpoint that has been found and checked, but not yet loaded."""

    def __init__(
        self, config: EngineConfig, name: str, placement: Placement, target: ModelConfig, progress: bool
    ) -> None:
        self._config, self._backend, self._dispatcher = config, placement.backend, placement.draft_experts
        self.checkpoint = Checkpoint(
            find_model(name, config.speculative_draft_model_revision, config.download_dir, progress)
        )
        self.algorithm = head_algorithm(self.checkpoint) or "STANDALONE"
        if config.speculative_algorithm not in (None, self.algorithm):
            raise LoadError(
                f"--speculative-algorithm is {config.speculative_algorithm}, but {name} is a draft for {self.algorithm}"
            )
        self._model_config = read_config(self.checkpoint.folder) if self.algorithm == "STANDALONE" else None
        self._format = self._weight_format()
        self._token_ids = _read_token_map(config.speculative_token_map, target.vocab_size)
        self.weight_bytes = packed_size(self.checkpoint, self._backend, self._format, self._dispatcher)
        keys = [tensor.shape[0] for key, tensor in self.checkpoint.tensors.items() if key.endswith("k_proj.weight")]
        self.kv_bytes_per_token = 2 * sum(keys) * KV_BYTES

    def check_tokenizer(self, target_folder: Path, tokenizer: Tokenizer) -> None:
        """A head has no tokenizer of its own, and a model without one cannot be checked."""
        theirs, ours = self.checkpoint.folder / "tokenizer.json", target_folder / "tokenizer.json"
        if self._model_config is None or not theirs.exists() or theirs.read_bytes() == ours.read_bytes():
            return
        wanted, found = tokenizer.vocabulary(), Tokenizer(self.checkpoint.folder).vocabulary()
        differing = sum(found.get(token) != index for token, index in wanted.items())
        if differing > _DIFFERING_TOKENS * len(wanted):
            raise LoadError(
                f"the draft {self._config.speculative_draft_model_path} has another tokenizer than the target: "
                f"{differing} of {len(wanted)} tokens differ"
            )

    def fingerprint(self) -> str:
        """Drafts with equal fingerprints write the same KV. This reads every tensor."""
        settings = read_json(self.checkpoint.folder / "config.json")
        digest = xxhash.xxh3_64(json.dumps([self._format, settings], sort_keys=True).encode())
        for name, tensor in sorted(self.checkpoint.tensors.items()):
            digest.update(name.encode() + tensor.read().tobytes())
        return f"{self.algorithm} {digest.hexdigest()}"

    def load(self, target: CausalLM, checkpoint: Checkpoint, pages: int, on_read: Callable[[int], object]) -> Draft:
        page_size = self._config.page_size
        if self._model_config is None:
            head = load_head(self.checkpoint, self._format, target, checkpoint, self._token_ids, self._dispatcher)
            head.allocate_kv(pages, page_size)
            features = np.zeros((1, len(head.taps) * target.config.hidden_size), np.float32)
            width = self._backend.to_numpy(head.fuse(self._backend.from_numpy(features))).shape[1]
            return Draft(head, self.weight_bytes, width)
        token_ids, own_size = self._token_ids, self._model_config.vocab_size
        if token_ids is not None:
            token_ids = token_ids[token_ids < own_size]
        elif own_size > target.vocab_size:  # padded further than the target's
            token_ids = np.arange(target.vocab_size, dtype=np.int32)
        weights = CheckpointWeights(
            self.checkpoint, self._backend, self._format, on_read, not self._config.disable_weight_cache
        )
        weights.dispatcher = self._dispatcher
        model = CausalLM(weights, self._model_config, token_ids)
        weights.finish("lm_head.weight")
        model.allocate_kv(pages, page_size)
        return Draft(model, self.weight_bytes)

    def _weight_format(self) -> WeightFormat:
        formats: dict[str, WeightFormat] = {"int8": "int8", "int4": "int4"}
        return formats.get(self._config.speculative_draft_model_quantization) or stored_format(self.checkpoint)


def find_draft(config: EngineConfig, placement: Placement, target: ModelConfig, progress: bool) -> DraftSource | None:
    name, algorithm = config.speculative_draft_model_path, config.speculative_algorithm
    if algorithm == "NONE":
        return None
    if name is not None:
        return DraftSource(config, name, placement, target, progress)
    if algorithm not in (None, "NGRAM"):
        raise LoadError(f"--speculative-algorithm {algorithm} needs --speculative-draft-model-path")
    if config.speculative_token_map:
        raise LoadError("--speculative-token-map needs --speculative-draft-model-path")
    return None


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
