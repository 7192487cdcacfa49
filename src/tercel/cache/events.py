"""The radix tree's changes as SGLang's KV events, with SGLang's block hashes. A block is one page."""

import hashlib
import struct
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from tercel.cache.keys import KeyScheme

Event = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Block:
    hash: int
    parent: int | None
    key: tuple[int, ...]
    salt: str
    digest: bytes  # the children's hashes chain on this whole digest, not on the published `hash`


Change = tuple[Literal["stored", "removed"], Block] | tuple[Literal["cleared"], None]
CLEARED: Change = ("cleared", None)


class Journal:
    """Collects a pool's changes until they are taken. `namespaced` selects the hashes of SGLang's format "dynamo"."""

    def __init__(self, keys: KeyScheme, page_size: int, namespaced: bool = False) -> None:
        self.keys = keys
        self.page_size = page_size
        self._namespaced = namespaced
        self._blocks: dict[Hashable, Block] = {}  # by the radix tree's node
        self._changes: list[Change] = [CLEARED]

    def __contains__(self, node: Hashable) -> bool:
        return node in self._blocks

    def stored(self, node: Hashable, parent_node: Hashable | None, key: tuple[int, ...], salt: str) -> None:
        parent = None if parent_node is None else self._blocks[parent_node]
        words = [token for unit in self.keys.units(key) for token in unit]
        chain = parent.digest if parent else _root_digest(salt)
        digest = _sha256(chain, struct.pack(f"<{len(words)}I", *words))
        published = digest
        if salt and self._namespaced:
            size = struct.pack("<Q", len(salt.encode()))
            published = _sha256(_sha256(b"sglang-kv-event-namespace-v1\0\1", size, salt.encode()), digest[:8])
        block_hash = int.from_bytes(published[:8], "big", signed=True)
        block = Block(block_hash, parent.hash if parent else None, key, salt, digest)
        self._blocks[node] = block
        self._changes.append(("stored", block))

    def removed(self, node: Hashable) -> None:
        self._changes.append(("removed", self._blocks.pop(node)))

    def cleared(self) -> None:
        self._blocks.clear()
        self._changes.append(CLEARED)

    def take(self) -> list[Change]:
        changes = self._changes
        self._changes = []
        return changes

    def as_events(self, changes: Iterable[Change]) -> list[Event]:
        """Turn changes into events. A run of removals, or of stores that each continue the last, makes one event."""
        events: list[Event] = []
        for kind, block in changes:
            last: Event = events[-1] if events else {"type": None}
            if block is None:
                events.append({"type": "AllBlocksCleared"})
            elif kind == "removed":
                if last["type"] != "BlockRemoved":
                    events.append({"type": "BlockRemoved", "block_hashes": [], "medium": "GPU"})
                events[-1]["block_hashes"].append(block.hash)
            else:
                if last["type"] != "BlockStored" or last["block_hashes"][-1] != block.parent:
                    events.append(self._open_store(block))
                events[-1]["block_hashes"].append(block.hash)
                events[-1]["token_ids"] += [unit if len(unit) > 1 else unit[0] for unit in self.keys.units(block.key)]
        return events

    def _open_store(self, first: Block) -> Event:
        event: Event = {"type": "BlockStored", "block_hashes": [], "parent_block_hash": first.parent, "token_ids": []}
        # To a router, "GPU" means the tier that the model reads, whatever the device.
        event |= {"block_size": self.page_size, "lora_id": None, "medium": "GPU"}
        return event | ({"cache_salt": first.salt} if first.salt else {})


def _root_digest(salt: str) -> bytes:
    return _sha256(b"sglang-cache-salt-v1\0", salt.encode()) if salt else b""


def _sha256(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()
