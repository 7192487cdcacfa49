"""The journal of an unfinished batch: its answers in the order in which they finished.

The file has JSON lines. The first is the run's identity. Each later line has an `index`, an `error` and an `answer`.
"""

import contextlib
import glob
import json
import logging
import os
from array import array
from pathlib import Path

from tercel.cli.batch_files import append_whole, json_line, open_to_append, writing
from tercel.cli.batch_identity import digest
from tercel.protocol.fields import Object

logger = logging.getLogger("tercel")

FORMAT_VERSION = 1
_MARK = ".unfinished-"


class Journal:
    """Saves answers as they finish, and reads them back by index.

    The file's name includes a hash of the run's identity, so a run cannot read or overwrite a different run's answers.
    """

    def __init__(self, output: Path, identity: Object, total: int, permissions: int) -> None:
        self._output = output
        self._header = {"format_version": FORMAT_VERSION, **identity}
        self.path = output.with_name(output.name + _MARK + digest([self._header]))
        self.count = 0
        self.errors: dict[int, str] = {}
        # Only each entry's place in the file is kept in memory.
        self._offsets = array("q", [0]) * total
        self._lengths = array("q", [0]) * total
        self._size = 0
        with writing(self.path):
            self._file = open_to_append(self.path, permissions)
            self._load()

    def __contains__(self, index: int) -> bool:
        return index < len(self._lengths) and self._lengths[index] > 0

    def add(self, index: int, answer: Object, error: str | None) -> None:
        if not self._size:
            self._append(self._header)
        offset = self._size
        self._append({"index": index, "error": error, "answer": answer})
        self._note(index, error, offset, self._size - offset)

    def answer(self, index: int) -> Object:
        entry = json.loads(os.pread(self._file.fileno(), self._lengths[index], self._offsets[index]))
        answer: Object = entry["answer"]
        return answer

    def what_is_kept(self) -> str:
        if not self.count:
            return "No answer is kept"
        return f"{self.count} of {len(self._lengths)} answers are kept in {self.path}; the same command resumes the run"

    def warn_of_others(self) -> None:
        """Warn of the journals that other runs have left for this output. The caller must hold the output's lock."""
        for name in glob.glob(glob.escape(f"{self._output}{_MARK}") + "*"):
            with contextlib.suppress(OSError):
                if (other := Path(name)) != self.path:
                    self._warn_of(other)

    def close(self) -> None:
        self._file.close()
        if not self.count:
            self.path.unlink(missing_ok=True)

    def _load(self) -> None:
        with self.path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n"):  # the run was killed while it wrote this line
                    break
                match _parse(line):  # a damaged entry is skipped, so its prompt is answered again
                    case {"index": int(index), "error": error, "answer": dict()} if 0 <= index < len(self._lengths):
                        self._note(index, error, self._size, len(line))
                self._size += len(line)
        self._file.truncate(self._size)

    def _append(self, value: Object) -> None:
        line = json_line(value)
        with writing(self.path):
            append_whole(self._file, line)
        self._size += len(line)

    def _note(self, index: int, error: str | None, offset: int, length: int) -> None:
        self.count += index not in self
        self._offsets[index] = offset
        self._lengths[index] = length
        if error is not None:
            self.errors[index] = error

    def _warn_of(self, other: Path) -> None:
        with other.open("rb") as file:
            first_line = file.readline()
        if not first_line:  # that run was killed before its first answer
            other.unlink()
            return
        header = _parse(first_line)
        if header.get("format_version") == FORMAT_VERSION:
            differences = [key for key in self._header | header if header.get(key) != self._header.get(key)]
        else:
            differences = ["the format version"]
        logger.warning(
            "%s has answers of an unfinished run that differs in: %s. They are not used. "
            "That run's command resumes it; delete the file to give it up",
            other,
            "; ".join(differences) or "the file's name",
        )


def _parse(line: bytes) -> Object:
    try:
        value = json.loads(line)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
