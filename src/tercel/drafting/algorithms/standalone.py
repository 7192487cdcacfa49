"""Drafting with an ordinary smaller model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tercel.backends import Unsupported
from tercel.backends.base import Tensor
from tercel.cache.groups import CacheGroup
from tercel.core.algorithms import ALGORITHMS
from tercel.core.errors import LoadError
from tercel.drafting.algorithms.base import CommittedRows, Draft, Frontier
from tercel.drafting.algorithms.source import DraftSource, OnRead, Recognised
from tercel.loader.checkpoint import Checkpoint
from tercel.loader.config import read_config
from tercel.loader.source import metadata_folder
from tercel.loader.tying import settle_tying
from tercel.models.causal_lm import CausalLM
from tercel.models.config import ModelConfig
from tercel.text.tokenizer import Tokenizer

_DIFFERING_TOKENS = 0.005  # the share of ids that sibling models use for special tokens of their own


class StandaloneDraft(Draft):
    def extend(self, rows: CommittedRows) -> None:
        rows.forward(lookahead=0)

    def expand(self, frontier: Frontier) -> Tensor:
        return frontier.forward(lookahead=0).hidden


class StandaloneSource(DraftSource):
    """Any language model with the target's tokenizer."""

    @staticmethod
    def recognise(checkpoint: Checkpoint, asked: str | None, target: ModelConfig) -> Recognised | None:
        return Recognised(ALGORITHMS["STANDALONE"], checkpoint)

    def check_tokenizer(self, target_folder: Path, tokenizer: Tokenizer) -> None:
        """Compare the vocabularies, or only their sizes if the draft has no tokenizer."""
        folder = metadata_folder(self.checkpoint.path)
        theirs = folder / "tokenizer.json"
        ours = target_folder / "tokenizer.json"
        if theirs.exists() and theirs.read_bytes() == ours.read_bytes():
            return
        wanted = tokenizer.vocabulary()
        differing = abs(self._model_config.vocab_size - self._target_vocab_size)
        if theirs.exists():
            found = Tokenizer(folder).vocabulary()
            differing = sum(found.get(token) != index for token, index in wanted.items())
        if differing > _DIFFERING_TOKENS * len(wanted):
            raise LoadError(
                f"the draft {self._config.speculative_draft_model_path} has another tokenizer than the target: "
                f"{differing} of {len(wanted)} tokens differ"
            )

    def load(self, target: CausalLM, target_checkpoint: Checkpoint, on_read: OnRead) -> Draft:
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

    def _inspect(self, target: ModelConfig) -> Sequence[CacheGroup]:
        self._model_config = settle_tying(self.checkpoint, read_config(self.checkpoint.path))
        self._target_vocab_size = target.vocab_size
        groups = self._model_config.cache_layout.groups
        if self._config.device == "cuda" and any(group.recurrent for group in groups):
            raise Unsupported("it does not support a STANDALONE draft with recurrent layers")
        return groups
