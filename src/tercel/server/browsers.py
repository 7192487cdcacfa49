"""Detects requests from other sites' pages, as opposed to the server's own page, the address bar or a program."""

import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import Scope

from tercel.server.app import GET
from tercel.server.origins import ANY_ORIGIN
from tercel.server.static import is_page

HIDDEN_ORIGIN = "null"  # what browsers send for a page that has no origin, or withholds it

_ACTING_PATHS = ("/flush_cache", "/health_generate")  # where a GET does more than read

# Localhost or an IP address. Any other name could be a foreign site's that now resolves to this server (DNS rebinding).
_FIXED_HOST = re.compile(r"(([\w-]+\.)*localhost|[\d.]+|\[[\da-f:.]+\])(:\d+)?")
# Desktop apps and extensions have URL schemes that no site can use. Tauri on Windows has a fixed host name instead.
_APP_ORIGIN = re.compile(r"(?!(https?|ftp|ipfs|ipns):)[a-z][a-z\d+.-]*://.*|https?://tauri\.localhost")
_ORIGIN_OF_URL = re.compile(r"https?://[^/?#]*")


def foreign_origin(scope: Scope, allowed: Collection[str]) -> str | None:
    """The origin of the page that sent this request, if it is neither the server's own nor allowed."""
    if ANY_ORIGIN in allowed or (scope["method"] in GET and is_page(scope["path"])):
        return None
    headers = Headers(scope=scope)
    origin = headers.get("origin") or _implied_origin(scope, headers, allowed)
    if origin is None or origin in allowed or _APP_ORIGIN.fullmatch(origin) or _is_own(origin, headers):
        return None
    return origin


def _is_own(origin: str, headers: Headers) -> bool:
    scheme, _, host = origin.partition("://")
    is_fixed = _FIXED_HOST.fullmatch(host) is not None
    if headers.get("sec-fetch-site") == "same-origin":  # this holds even if a proxy has changed Host
        return is_fixed or scheme == "https"  # a rebound name would fail the check of the proxy's certificate
    return is_fixed and host == headers.get("host")


def _implied_origin(scope: Scope, headers: Headers, allowed: Collection[str]) -> str | None:
    """The origin behind a request without Origin, such as an image, a link, or a script's GET to its own host.

    Returns None if no page sent the request, or if the page could neither read the reply nor change anything.
    """
    if not _may_be_from_page(headers):
        return None
    if referrer := _ORIGIN_OF_URL.match(headers.get("referer", "")):
        return referrer[0]
    site = headers.get("sec-fetch-site")
    host = headers.get("host", "")
    is_rebindable = not _FIXED_HOST.fullmatch(host) and f"http://{host}" not in allowed
    if site == "same-origin":
        return f"https://{host}" if is_rebindable else None
    if site is None and is_rebindable:
        return f"http://{host}"
    if site is None and scope["path"] not in _ACTING_PATHS:  # the address bar, or a page that cannot see the reply
        return None
    return HIDDEN_ORIGIN


def _may_be_from_page(headers: Headers) -> bool:
    """Whether a web page may have sent this request, which has no Origin header."""
    match headers.get("sec-fetch-site"):
        case None:  # browsers send this header only to loopback and over HTTPS
            return _is_browser(headers)
        case "none":  # the address bar, an extension or an app's main process, unless a page asked for a prefetch
            return "sec-purpose" in headers
        case "same-origin":
            return True
    return headers.get("sec-fetch-mode") != "cors"  # "cors" is an app: a page would have sent Origin


def _is_browser(headers: Headers) -> bool:
    """Guess whether a browser sent a request that has no Sec-Fetch-Site.

    Many programs borrow a browser's User-Agent, and some send Accept-Language, but few do both.
    """
    if "accept-language" not in headers or "sec-fetch-mode" in headers:  # Node's fetch sends both of these
        return False
    agent = headers.get("user-agent", "")
    return ("AppleWebKit/" in agent or "Gecko/" in agent) and "Electron/" not in agent
