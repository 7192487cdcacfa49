"""Which tokens identify a page.

An EAGLE head's KV in slot i depends on token i + 1. So with bigram keys, a page is identified by its own tokens and by
the first token of the next page. The pool, the prompt cache, hand-offs and the router all get that rule from here.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tercel.core.algorithms import ALGORITHMS


@dataclass(frozen=True, slots=True)
class KeyScheme:
    lookahead: int  # the KV in slot i depends on the tokens up to i + lookahead

    def whole_pages(self, tokens: int, page_size: int) -> int:
        """How many pages of a text with this many tokens have a complete key."""
        return max(tokens - self.lookahead, 0) // page_size

    def key_length(self, page_size: int) -> int:
        """How many tokens identify one page."""
        return page_size + self.lookahead

    def page_key(self, tokens: Sequence[int], page: int, page_size: int) -> tuple[int, ...]:
        return tuple(tokens[page * page_size : (page + 1) * page_size + self.lookahead])

    def units(self, key: Sequence[int]) -> list[tuple[int, ...]]:
        """Split a page's key by slot, as KV events list it: a pair of tokens under bigram keys, else one token."""
        return list(zip(*(key[offset:] for offset in range(self.lookahead + 1)), strict=False))


UNIGRAM = KeyScheme(lookahead=0)
BIGRAM = KeyScheme(lookahead=1)


def tokens_of_pairs(pairs: Sequence[Sequence[int]]) -> list[int]:
    """The tokens that `BIGRAM.units` made these pairs from."""
    return [*(first for first, _ in pairs), pairs[-1][1]]


def scheme_of(algorithm: object) -> KeyScheme:
    """The scheme of a worker that reports this speculative algorithm, which may be missing or malformed."""
    known = ALGORITHMS.get(algorithm.upper()) if isinstance(algorithm, str) else None
    return KeyScheme(known.key_lookahead) if known else UNIGRAM
