"""The log's entry for a request that failed."""

import logging
import re

from starlette.datastructures import Headers
from starlette.types import Scope

from tercel.core.errors import ContextLengthExceeded
from tercel.protocol.call import Failure
from tercel.server.app import MATCHED
from tercel.server.errors import FAILURE
from tercel.server.logs import without_client_text
from tercel.server.routes import HEALTH_PATHS
from tercel.server.static import is_page

logger = logging.getLogger("tercel")

REFUSED_ORIGIN = "tercel.refused_origin"  # a key of the ASGI scope: the origin of a page that was refused

_PLAIN_NAME = re.compile(r"[\w/.:-]{1,80}", re.ASCII)


def log_failure(scope: Scope, status: int) -> None:
    """Log why the request was refused or broke off, if it did. A stream that failed has already sent status 200."""
    failure: Failure | None = scope.get(FAILURE)
    status = failure.status if failure else status
    is_probe = scope["path"] in HEALTH_PATHS or is_page(scope["path"])
    if status < 400 or (status == 503 and is_probe):
        return
    address, _ = scope.get("client") or ("an unknown address", None)
    request = f"{_if_plain(scope['method'])} {_if_plain(scope['path'])}"
    # The status is part of the format, so that a flood of one status does not hide the others.
    logger.warning(f"{status} for %s from %s: %s", request, address, _reason(scope, status, failure))


def _reason(scope: Scope, status: int, failure: Failure | None) -> str:
    origin = Headers(scope=scope).get("origin") if scope["method"] == "OPTIONS" else scope.get(REFUSED_ORIGIN)
    if origin is not None:
        return f"a page at {_if_plain(origin)} may not make this call (--allowed-origins)"
    if status == 404 and MATCHED not in scope:
        return "there is no such route"
    if failure is None:
        return "see the reply"
    if failure.code == ContextLengthExceeded.code:  # this message holds only counts, and none of the client's text
        return failure.message
    return without_client_text(failure.message)


def _if_plain(name: str) -> str:
    """A method, path or origin for the log, or "..." unless it is short and plain, since the client chose it."""
    return name if _PLAIN_NAME.fullmatch(name) else "..."
