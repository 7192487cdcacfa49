"""Keeps the log readable and private: one line an entry, no flood, and none of a client's text."""

import logging
import re
import traceback

logger = logging.getLogger("tercel")

MOST_ALIKE = 5  # warnings of one kind between two summaries
NEVER_HELD_BACK = {"never_held_back": True}  # pass as `extra` to exempt a warning that clients cannot cause at will
_MOST_CHARACTERS = 2000

# Error messages have a client's text only in these places: after a colon, as the wrong value, or in quotes.
_DETAIL = re.compile(r"(: |, not (?!-?[\d.]{1,12}$)).*", re.DOTALL)
_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*+\1?""", re.DOTALL)


def without_client_text(message: str) -> str:
    """An error's message, with "..." wherever it may repeat a request."""
    return _QUOTED.sub("'...'", _DETAIL.sub(r"\1...", message))


class LogGuard(logging.Filter):
    """A handler's filter. It makes each entry one line, and holds back repeated warnings until `summarise`.

    Warnings are of one kind if they have the same format string.
    """

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[str, tuple[int, str]] = {}  # for each kind, its count and its latest line

    def filter(self, record: logging.LogRecord) -> bool:
        kind = str(record.msg)
        line = _one_line(record)
        record.msg = line
        record.args = record.exc_info = record.exc_text = None
        if record.levelno < logging.WARNING or hasattr(record, "never_held_back"):
            return True
        count, _ = self._seen.get(kind, (0, ""))
        self._seen[kind] = (count + 1, line)
        return count < MOST_ALIKE

    def summarise(self) -> None:
        """Log how many warnings of each kind were held back, and reset the counts."""
        seen = self._seen
        self._seen = {}
        for count, line in seen.values():
            if count > MOST_ALIKE:
                logger.warning("Left out %d more like this: %s", count - MOST_ALIKE, line, extra=NEVER_HELD_BACK)


def guard_log() -> LogGuard:
    """Put a new guard on this process's log."""
    log_guard = LogGuard()
    for handler in logging.getLogger().handlers:
        handler.addFilter(log_guard)
    return log_guard


def _one_line(record: logging.LogRecord) -> str:
    text = record.getMessage().strip()
    if record.exc_info and (error := record.exc_info[1]):
        text += f". {_traceback(error)}"
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:_MOST_CHARACTERS])


def _traceback(error: BaseException) -> str:
    """An exception's type and where it arose. Its message is left out, since that may hold any part of a prompt."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    places = [f"{'/'.join(frame.filename.split('/')[-2:])}:{frame.lineno} {frame.name}" for frame in frames]
    return f"Traceback of {type(error).__name__}, innermost first: {', '.join(places)}"
