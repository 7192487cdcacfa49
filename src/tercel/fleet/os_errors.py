"""What a failed connection means: the router's own lack of file descriptors, or a worker's machine that is gone."""

import errno

from tercel.engine.tracker import EngineUnavailable

_LACK_OF_FILES = (errno.EMFILE, errno.ENFILE, errno.EBUSY)  # glibc's resolver reports the lack as EBUSY
_NO_ROUTE = (errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH)


class OutOfFiles(EngineUnavailable):
    """The router could not open a connection. Another worker would fare no better."""

    def __init__(self) -> None:
        super().__init__("the router is out of file descriptors (ulimit -n); try again later")


def is_lack_of_files(error: BaseException) -> bool:
    return _has_errno(error, _LACK_OF_FILES)


def is_unreachable(error: BaseException) -> bool:
    return _has_errno(error, _NO_ROUTE)


def _has_errno(error: BaseException | None, numbers: tuple[int, ...]) -> bool:
    """Whether the error, or one that led to it, has one of these numbers."""
    if error is None:
        return False
    if isinstance(error, BaseExceptionGroup):  # one for each address of a host
        return any(_has_errno(each, numbers) for each in error.exceptions)
    return getattr(error, "errno", None) in numbers or _has_errno(error.__cause__ or error.__context__, numbers)
