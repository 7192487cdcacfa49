"""A batch's answers on standard output, a pipe or a device."""

import contextlib
import logging
from pathlib import Path
from typing import TextIO

from tercel.cli.batch_files import json_line, locked, writing
from tercel.cli.batch_identity import digest
from tercel.cli.batch_journal import Journal
from tercel.core.errors import TercelError
from tercel.core.user_cache import cache_folder
from tercel.protocol.fields import Object

logger = logging.getLogger("tercel")


class AnswerStream:
    """Writes answers to a stream, in the input's order.

    A stream cannot be read back, so a resumed run writes every answer again. The journal is in the user's cache folder.
    If the journal cannot be written the run goes on, since the output may be on another disk.
    """

    def __init__(self, path: Path | None, identity: Object, total: int) -> None:
        self._path = path
        self._total = total
        self._written = 0
        self._unsaved: dict[int, Object] = {}  # answers that wait for an earlier one, and that the journal lacks
        self._files = contextlib.ExitStack()
        self._file: TextIO | None = None  # None prints to the current `sys.stdout`, which a progress bar may replace
        if path is not None:
            with writing(path):
                self._file = self._files.enter_context(path.open("w", encoding="utf-8"))
        self._journal = self._open_journal(identity)
        self._is_saving = self._journal is not None
        self.errors = dict(self._journal.errors) if self._journal else {}

    def missing(self) -> list[int]:
        return [index for index in range(self._total) if not (self._journal and index in self._journal)]

    def add(self, index: int, answer: Object, error: str | None) -> None:
        if error is not None:
            self.errors[index] = error
        if not self._save(index, answer, error):
            self._unsaved[index] = answer
        self._catch_up()

    def finish(self) -> None:
        self._catch_up()
        if self._path and self._file:
            with writing(self._path):
                self._file.close()
        if self._journal:
            self._journal.path.unlink(missing_ok=True)

    def what_is_kept(self) -> str:
        kept = self._journal.what_is_kept() if self._journal else "This run cannot be resumed"
        return f"{kept}. The first {self._written} answers were written"

    def close(self) -> None:
        with contextlib.suppress(OSError):  # anything still buffered is from a write that has already failed
            self._files.close()

    def _open_journal(self, identity: Object) -> Journal | None:
        name = cache_folder("batches") / digest([identity])
        try:
            name.parent.mkdir(parents=True, exist_ok=True)
            self._files.enter_context(locked(name))
            return self._files.enter_context(contextlib.closing(Journal(name, identity, self._total, 0o600)))
        except TimeoutError:
            logger.warning("This run cannot be resumed: another with the same input and settings has the journal")
        except (OSError, TercelError) as error:
            logger.warning("This run cannot be resumed: %s", error)
        return None

    def _save(self, index: int, answer: Object, error: str | None) -> bool:
        if self._journal and self._is_saving:
            try:
                self._journal.add(index, answer, error)
            except TercelError as failure:
                logger.warning("Later answers are not kept for a resume: %s", failure)
                self._is_saving = False
        return self._is_saving

    def _catch_up(self) -> None:
        while (answer := self._take(self._written)) is not None:
            with writing(self._path or "standard output"):
                print(json_line(answer).decode(), end="", file=self._file, flush=True)
            self._written += 1

    def _take(self, index: int) -> Object | None:
        if self._journal and index in self._journal:
            return self._journal.answer(index)
        return self._unsaved.pop(index, None)
