"""The chat page and its files, under a policy that lets it load nothing from elsewhere and run nothing inline."""

from functools import cache
from importlib.resources import files
from pathlib import PurePath

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tercel.server.app import GET, ApiRoute

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none';"
        " form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # or a browser could mix the scripts of two releases
}


def is_page(path: str) -> bool:
    """Whether this is the path of the page or of one of its files, which need neither a model nor a key."""
    return path == "/" or path.startswith("/page/")


def page(status: int) -> Response:
    """The chat page with any status. Its script tells the user if the model is loading or a key is needed."""
    return _file("index.html", status)


def _file(name: str, status: int = 200) -> Response:
    if name not in _contents():
        raise HTTPException(404, "the page has no such file")
    return Response(_contents()[name], status, _HEADERS, _MEDIA_TYPES[PurePath(name).suffix])


@cache
def _contents() -> dict[str, bytes]:
    entries = files("tercel.server").joinpath("page").iterdir()
    return {entry.name: entry.read_bytes() for entry in entries if PurePath(entry.name).suffix in _MEDIA_TYPES}


async def _index(request: Request) -> Response:
    return page(503 if request.app.service is None else 200)


async def _page_file(request: Request) -> Response:
    return _file(request.path_params["name"])


PAGE_ROUTES = [ApiRoute("/", GET, _index), ApiRoute("/page/{name}", GET, _page_file)]
