"""A file's name: a hash of everything that its page depends on."""

import hashlib
import json
import struct
from collections.abc import Sequence

from tercel.cache.keys import KeyScheme
from tercel.core.hand_off import Pairing


class PageNames:
    """Names the files. A page's digest is a hash of its key and of the digest of the page before it.

    The chain starts with the cache salt, and with the `pairing`: the settings that decide the bits of the KV.
    """

    def __init__(self, pairing: Pairing, keys: KeyScheme, page_size: int) -> None:
        self._engine = hashlib.sha256(json.dumps(pairing, sort_keys=True).encode()).digest()
        self._keys = keys
        self._page_size = page_size
        self.prefix = self._engine[:4].hex()  # of every file that this engine can read

    def root(self, salt: str) -> bytes:
        return hashlib.sha256(self._engine + json.dumps(salt).encode()).digest()

    def digest(self, parent: bytes, tokens: Sequence[int], page: int) -> bytes:
        key = self._keys.page_key(tokens, page, self._page_size)
        return hashlib.sha256(parent + struct.pack(f"<{len(key)}I", *key)).digest()

    def file(self, digest: bytes, group: int) -> str:
        return f"{self.prefix}-{digest.hex()}-{group}"
