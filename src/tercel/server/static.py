"""The chat page, under a policy that runs its own inline script and style and nothing else."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from tercel.server.app import GET, ApiRoute


def is_page(path: str) -> bool:
    """Whether this is the path of the page or of one of its files, which need neither a model nor a key."""
    return path == "/" or path.startswith("/page/")


@cache
def page(status: int = 200) -> HTMLResponse:
    html = files("tercel.server").joinpath("page/index.html").read_text(encoding="utf-8")
    policy = (
        f"default-src 'none'; script-src {_hashes(html, 'script')}; style-src {_hashes(html, 'style')};"
        " connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return HTMLResponse(html, status, headers={"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"})


def _hashes(html: str, tag: str) -> str:
    """The policy's sources for the inline blocks with this tag."""
    blocks = re.findall(rf"<{tag}\b[^>]*>(.*?)</{tag}>", html, re.DOTALL)
    digests = [base64.b64encode(hashlib.sha256(block.encode()).digest()).decode() for block in blocks]
    return " ".join(f"'sha256-{digest}'" for digest in digests) or "'none'"


async def _index(_: Request) -> Response:
    return page()


PAGE_ROUTES = [ApiRoute("/", GET, _index)]
