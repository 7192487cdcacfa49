"""Reads text that arrives in pieces.

Each reading method is a generator that yields while it needs more text, and then returns its result. A parser calls
them with `yield from`, and so cannot see where the pieces were cut.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]


def ignore(text: str) -> None:
    """The `emit` for text that is not wanted."""


class Scanner:
    def __init__(self) -> None:
        self.ended = False  # no more pieces will come
        self.cut_off = False  # a limit ended the text, so it may end inside a tag
        self._record: list[str] | None = None
        self._text = ""
        self._at = 0

    def feed(self, piece: str) -> None:
        self._text = self._text[self._at :] + piece
        self._at = 0

    def unread(self, text: str) -> None:
        """Put back the text that was just read."""
        self._text = text + self._text[self._at :]
        self._at = 0

    @contextmanager
    def recording(self) -> Iterator[list[str]]:
        """Collect in a list all that is read within the block, so that text which proves to be no call can be kept."""
        self._record = []
        yield self._record
        self._record = None

    def forget(self) -> None:
        """Drop what `recording` has collected so far, because that text was a call or its tags."""
        if self._record is not None:
            self._record.clear()

    def peek(self) -> Reading[str]:
        """Return the next character without reading it, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self) -> Reading[str]:
        """Read the next character, or "" at the end."""
        yield from self.peek()
        return self._advance(1)

    def at_cut(self) -> Reading[bool]:
        """Tell whether a limit ended the text here."""
        return not (yield from self.peek()) and self.cut_off

    def at(self, *literals: str) -> Reading[str]:
        """Return the first of `literals` that comes next, or "", without reading it.

        If a limit ended the text partway through one of them, the partial literal is dropped.
        """
        for literal in filter(None, literals):
            while (ahead := self._text[self._at : self._at + len(literal)]) != literal and literal.startswith(ahead):
                if self.ended:
                    self._at += len(ahead) if self.cut_off else 0
                    break
                yield
            if ahead == literal:
                return literal
        return ""

    def accept(self, *literals: str) -> Reading[str]:
        """Read and return the first of `literals` that comes next, or else return ""."""
        found = yield from self.at(*literals)
        return self._advance(len(found))

    def accept_words(self, text: str) -> Reading[bool]:
        """Read the words of `text`, with any whitespace before each. On a mismatch, the earlier words stay consumed."""
        for word in text.split():
            yield from self.space()
            if not (yield from self.accept(word)):
                return False
        return True

    def space(self, also: str = "") -> Reading[str]:
        """Read a run of whitespace, and of the characters in `also`."""
        run = []
        while character := (yield from self.peek()):
            if not character.isspace() and character not in also:
                break
            run.append(self._advance(1))
        return "".join(run)

    def text_before(self, tags: Sequence[str], emit: Callable[[str], None]) -> Reading[str | None]:
        """Pass the text up to one of `tags` to `emit`, and leave the tag unread.

        The whitespace before the tag is returned, not emitted. If no tag comes, the result is None.
        """
        while True:
            space = yield from self.space()
            if (yield from self.at(*tags)):
                return space
            character = yield from self.take()
            emit(space + character)
            if not character:
                return None

    def text_until(self, tag: str, emit: Callable[[str], None]) -> Reading[str | None]:
        """Do as `text_before`, and read the tag."""
        space = yield from self.text_before([tag], emit)
        yield from self.accept(tag)
        return space

    def rest(self, emit: Callable[[str], None]) -> Reading[None]:
        """Pass on all the remaining text."""
        while (yield from self.peek()):
            emit(self._advance(len(self._text)))

    def json_value(self, emit: Callable[[str], None]) -> Reading[None]:
        """Pass on the text of one JSON value. Only strings and brackets are followed; a tag ends a broken value."""
        depth = 0
        quoted = False
        while character := (yield from self.peek()):
            if not quoted and (character == "<" or (depth == 0 and character in ",]}")):
                return
            emit(self._advance(1))
            if quoted and character == "\\":
                emit((yield from self.take()))
            elif character == '"':
                quoted = not quoted
            elif not quoted and character in "[{":
                depth += 1
            elif not quoted and character in "]}":
                depth -= 1
            if depth == 0 and not quoted and character in '"]}':
                return

    def _advance(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        if self._record is not None:
            self._record.append(text)
        return text
