"""Which other sites' pages may call the server from a browser."""

import json
import re

from tercel.core.errors import LoadError

ANY_ORIGIN = "*"

_ORIGIN = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<host>[a-z0-9._-]+|\[[0-9a-f:.]+\])(?::(?P<port>\d{1,5}))?/?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}


def read_origins(text: str) -> list[str]:
    """The origins in --allowed-origins, which has commas between them or, as in vLLM, is a JSON list."""
    if not text.lstrip().startswith("["):
        return [_as_browsers_send(origin) for origin in text.replace(",", " ").split()]
    try:
        return [_as_browsers_send(str(origin)) for origin in json.loads(text)]
    except json.JSONDecodeError as error:
        raise LoadError(
            f"--allowed-origins is not a JSON list ({error}); origins can also be split by commas"
        ) from None


def _as_browsers_send(origin: str) -> str:
    """Normalise an origin. Origins are compared as text, so capitals, a final slash or a default port never match."""
    if origin == ANY_ORIGIN:
        return origin
    parts = _ORIGIN.fullmatch(origin.lower())
    if parts is None:
        raise LoadError(f"--allowed-origins takes * or origins such as http://localhost:3000, not {origin!r}")
    scheme, host, port = parts.groups()
    return f"{scheme}://{host}" if port in (None, _DEFAULT_PORTS.get(scheme)) else f"{scheme}://{host}:{port}"
