"""The router's copy of one cache: the blocks that its KV events announce, and whether that copy is reliable."""

import logging
import struct
from collections import Counter, deque
from typing import Literal

import msgspec

from tercel.cache.keys import BIGRAM, UNIGRAM, tokens_of_pairs
from tercel.fleet.prefix_index import Layout, PrefixIndex, local_hashes
from tercel.protocol.fields import Object

logger = logging.getLogger("tercel")

State = Literal["no_events", "syncing", "synced", "degraded"]

_ARRAY_FIELDS = {  # older releases of SGLang sent each event as an array
    "BlockStored": ("type", "block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium"),
    "BlockRemoved": ("type", "block_hashes", "medium"),
}
_RECENT = 16  # predictions that the self-check looks at
_DRIFTING_FROM = 8  # this many wrong predictions among them set `drifting`
_SOUND_UP_TO = 2  # at most this many clear it again; races with eviction can explain a few


class KvIndexer:
    """Applies a cache's KV events to a prefix index, and checks the index against what the worker reports."""

    def __init__(self, name: str, layout: Layout, state: State, recurrent: bool = False) -> None:
        self.name = name
        self.index = PrefixIndex(layout)
        self.state = state
        self.drifting = False
        self.contradictions = Counter[str]()  # by kind
        self.resyncs = 0
        self.predicted_tokens = 0
        self.reported_tokens = 0
        self._card_layout = layout
        self._recurrent = recurrent
        self._wrong = deque[bool](maxlen=_RECENT)

    def apply(self, payload: bytes) -> bool:
        """Take in a batch. Returns False if the index can no longer be complete."""
        try:
            applied = [self._apply_event(event) for event in msgspec.msgpack.decode(payload)[1]]
        except (msgspec.DecodeError, ValueError, TypeError, LookupError, AttributeError, struct.error) as error:
            self._contradict("unreadable", f"sent a batch that cannot be read: {error!r:.200}")
            return False
        return all(applied)

    def degrade(self, reason: str) -> None:
        """Give up on a complete index: forget it, and keep only what is stored from now on."""
        self.index.clear()
        if self.state != "degraded":
            logger.warning("The index of %s is degraded until its cache is flushed: %s", self.name, reason)
        self.state = "degraded"

    def check(self, predicted: int, reported: int) -> None:
        """Compare a predicted overlap with the worker's `cached_tokens`."""
        self.predicted_tokens += predicted
        self.reported_tokens += reported
        if self.state != "synced" or not (predicted or reported):
            return
        # A recurrent model resumes only at snapshots, which events do not show, so a shorter hit is no error there.
        error = reported - predicted if self._recurrent else abs(predicted - reported)
        self._wrong.append(error > self.index.layout.page_size)
        wrong = sum(self._wrong)
        was_drifting = self.drifting
        self.drifting = wrong > _SOUND_UP_TO if was_drifting else wrong >= _DRIFTING_FROM
        if self.drifting and not was_drifting:
            logger.warning(
                "Predicted overlap differs from the cached_tokens of %s in %d of the last %d requests, now %d for %d",
                self.name,
                wrong,
                len(self._wrong),
                predicted,
                reported,
            )

    def _apply_event(self, event: Object | list[str]) -> bool:
        if isinstance(event, list):
            event = dict(zip(_ARRAY_FIELDS.get(event[0], ("type",)), event, strict=False))
        if event.get("ownership") is not None or event.get("medium") not in (None, "GPU"):
            return True  # another tier, or another owner's blocks
        if event["type"] == "BlockStored":
            return self._store(event)
        if event["type"] == "BlockRemoved":
            self.index.remove(event["block_hashes"])
        elif event["type"] == "AllBlocksCleared":
            self.index.clear()
            self.state = "synced"
        return True

    def _store(self, event: Object) -> bool:
        tokens = event["token_ids"]
        keys = UNIGRAM
        if isinstance(tokens[0], list):
            tokens = tokens_of_pairs(tokens)
            keys = BIGRAM
        layout = Layout(keys, event["block_size"])
        if len(event["token_ids"]) != layout.page_size * len(event["block_hashes"]):
            raise ValueError("token_ids does not fill the blocks")
        blocks = local_hashes(tokens, layout, event.get("cache_salt") or "", event.get("lora_name") or "")
        if layout != self._card_layout:
            self._contradict("layout", f"has {self._card_layout} on its card, but {layout} in its events, which win")
        if layout != self.index.layout:
            self.index = PrefixIndex(layout)
        if self.index.store(event["block_hashes"], event["parent_block_hash"], blocks) or self.state != "synced":
            return True
        self._contradict("unknown_parent", "stored a block under a parent that it never announced")
        return False

    def _contradict(self, kind: str, message: str) -> None:
        if not self.contradictions[kind]:
            logger.warning("%s %s", self.name, message)
        self.contradictions[kind] += 1
