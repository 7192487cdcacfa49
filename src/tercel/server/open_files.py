"""How many connections and requests the limit on open files has room for."""

import resource

BACKLOG = 2048  # connections that wait in the kernel to be accepted; they use no file descriptor yet
ACCEPTED_AT_ONCE = 16  # small, since a few such batches are accepted before idle connections close to make room
NEWCOMERS = 2 * ACCEPTED_AT_ONCE  # connections that may be open but not yet read; a health probe must fit among them

_WANTED_FILES = 65536
_OTHER_FILES = 128  # reserved for those batches, and for the process's own sockets and files
_CONNECTIONS_FOR_OTHER_ROUTES = 16  # so that /metrics and /abort_request work while the queue is full


def raise_file_limit() -> None:
    """Raise the soft limit on open files, which is often only 1024 for the sake of programs that use select()."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_FILES)), hard))


def max_connections(is_router: bool) -> int:
    """The most connections from clients. A router keeps half of its files for its connections to workers."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _OTHER_FILES
    return max(files // 2 if is_router else files, 1 + NEWCOMERS + _CONNECTIONS_FOR_OTHER_ROUTES)


def max_idle_connections() -> int:
    """The most idle connections that a router keeps to each worker. Few, to leave the files to open requests."""
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _WANTED_FILES) // 1024


def max_http_requests(is_router: bool) -> int:
    """The most HTTP requests in progress, on any route."""
    return max_connections(is_router) - NEWCOMERS


def max_open_requests(is_router: bool) -> int:
    """The most generation requests. Each may hold a client's connection and, on a router, one to a worker."""
    return max_http_requests(is_router) - _CONNECTIONS_FOR_OTHER_ROUTES
