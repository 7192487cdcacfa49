"""The pages that one request holds: a page table (in vLLM, a block table) for each cache group."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from tercel.cache.radix import Node
from tercel.cache.resume_points import Worth
from tercel.core.step import StateSlots


@dataclass(eq=False, slots=True)
class PageTable:
    pages: list[int] = field(default_factory=list)
    first: int = 0  # the pages before this one have left the window, and the group's null page stands in for them
    written: int = 0  # in a lazy group, the leading slots that hold KV; in a recurrent one, the tokens in its state
    from_disk: range = range(0)  # the pages that were read from --prompt-cache-dir


class Lease:
    """One request's pages and recurrent states.

    The leading pages of every table belong to the radix tree's nodes in `shared`, and stay locked there. The later
    pages are private.
    """

    def __init__(self, groups: int, page_size: int, salt: str) -> None:
        self.page_size = page_size
        self.salt = salt
        self.tables = [PageTable() for _ in range(groups)]
        self.page_tables = [table.pages for table in self.tables]  # the same lists, as a `Span` takes them
        self.states: dict[int, StateSlots] = {}  # by recurrent group
        self.shared: list[Node] = []
        self.prompt_length = 0
        # Where, in pages, later requests are likely to branch off this text. The text's end is not listed.
        self.resume_pages: dict[int, Worth] = {}
        self.hand_off_page = 0  # the page at which a decode worker will resume, or 0 without a hand-off
        self.length = 0  # slots that the next step may use

    @property
    def empty(self) -> bool:
        return not any(self.page_tables)

    def written(self, groups: Iterable[int]) -> int:
        """How many leading tokens these lazy groups have read. What other requests wrote to shared pages counts."""
        return min(self._written(group) for group in groups)

    def mark_written(self, groups: Iterable[int], length: int) -> None:
        for group in groups:
            table = self.tables[group]
            if group not in self.states:
                for node in self.shared[table.written // self.page_size : length // self.page_size]:
                    page = node.pages[group]
                    assert page
                    page.written = True
            table.written = length

    def _written(self, group: int) -> int:
        table = self.tables[group]
        if group in self.states:  # a state cannot skip tokens
            return table.written
        for index in range(table.written // self.page_size, len(self.shared)):
            page = self.shared[index].pages[group]
            if not (page and page.written):
                break
            table.written = (index + 1) * self.page_size
        return table.written
