"""Reading text that arrives in pieces.

Each reading method is a generator that yields while it needs more text. A parser written with them cannot see where
the pieces were cut.
"""

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self.record: list[str] | None = None  # while set, it collects all that is read
        self._text = ""
        self._at = 0

    def feed(self, piece: str) -> None:
        self._text = self._text[self._at :] + piece
        self._at = 0

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self) -> Reading[str]:
        yield from self.peek()
        return self._advance(1)

    def accept(self, literal: str) -> Reading[bool]:
        """Read `literal` if it comes next."""
        while True:
            ahead = self._text[self._at : self._at + len(literal)]
            if ahead == literal:
                self._advance(len(literal))
                return True
            if self.ended or not literal.startswith(ahead):
                return False
            yield

    def space(self, also: str = "") -> Reading[str]:
        """Read a run of whitespace, and of the characters in `also`."""
        run = []
        while (character := (yield from self.peek())) and (character.isspace() or character in also):
            run.append(self._advance(1))
        return "".join(run)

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
            elif not quoted:
                depth += (character in "[{") - (character in "]}")
            if depth == 0 and not quoted and character in '"]}':
                return

    def _advance(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        if self.record is not None:
            self.record.append(text)
        return text
