"""The flags of `tercel route`: the server's, and these."""

import os
from dataclasses import dataclass
from urllib.parse import urlsplit

from tercel.core.config import flag
from tercel.core.errors import LoadError, RequestError
from tercel.server.config import ServerConfig


@dataclass(slots=True)
class RouterConfig(ServerConfig):
    worker_urls: str = flag("", "The workers, separated by commas. More can be added at /workers.")
    worker_api_key: str | None = flag(None, "The workers' key. Default: --api-key.", env="TERCEL_WORKER_API_KEY")
    policy: str = flag("cache_aware", "How a worker is picked.", choices=("cache_aware", "round_robin"))
    tokenizer_path: str | None = flag(None, "The model's name or folder on this machine. Default: the workers'.")
    worker_startup_timeout_secs: float = flag(600.0, "Exit if no worker is ready by then.", least=0.1, most=1e6)
    health_check_interval_secs: float = flag(2.0, "Seconds between checks of a worker.", least=0.01, most=3600.0)
    watchdog_timeout: float = flag(30.0, "Seconds of silence after which a worker is hung.", least=0.1, most=1e6)

    def __post_init__(self) -> None:
        ServerConfig.__post_init__(self)
        if self.worker_api_key == "":
            raise LoadError("--worker-api-key is empty")
        key = self.worker_api_key or self.api_key
        if key and (not key.isprintable() or key != key.strip()):
            raise LoadError("the API key has a line break or an outer space, so no header can carry it")
        try:
            self.urls()
        except RequestError as error:
            raise LoadError(f"--worker-urls: {error}") from None

    def urls(self) -> list[str]:
        return [worker_url(url) for url in self.worker_urls.replace(",", " ").split()]

    def worker_headers(self) -> dict[bytes, bytes]:
        key = self.worker_api_key or self.api_key
        return {b"authorization": b"Bearer " + os.fsencode(key)} if key else {}


def worker_url(text: str) -> str:
    """The URL in its canonical form. It goes into reply headers and the log, so it may hold no password."""
    from httpx import URL, InvalidURL

    try:
        URL(text)  # raises for a URL that httpx would refuse later
        parts = urlsplit(text)
        is_plain = len(text) < 2000 and text.isascii() and text.isprintable() and not set(text) & set(" @?#")
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/').removesuffix('/v1')}"
    except (ValueError, InvalidURL):
        pass
    raise RequestError(f"{text[:200]!r} is not a URL of the form http://HOST:PORT")
