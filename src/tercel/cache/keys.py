"""Which tokens identify a page. The off-by-one of bigram keys lives here and nowhere else."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class KeyScheme:
    lookahead: int  # the KV in slot i depends on the tokens up to i + lookahead

    def whole_pages(self, tokens: int, page_size: int) -> int:
        """How many pages this many tokens identify."""
        return max(tokens - self.lookahead, 0) // page_size

    def page_key(self, tokens: Sequence[int], page: int, page_size: int) -> tuple[int, ...]:
        return tuple(tokens[page * page_size : (page + 1) * page_size + self.lookahead])


UNIGRAM = KeyScheme(lookahead=0)
BIGRAM = KeyScheme(lookahead=1)
