"""Tercel, an LLM server built around speculative decoding. Names that `__all__` does not list are private."""

from typing import TYPE_CHECKING, Any

from tercel.core.errors import LoadError, RequestError, TercelError
from tercel.core.version import __version__

if TYPE_CHECKING:
    from tercel.offline import Engine

__all__ = ["Engine", "LoadError", "RequestError", "TercelError", "__version__"]


def __getattr__(name: str) -> Any:
    """Import the engine on first use, so that the command line and the server's front end start without it."""
    if name == "Engine":
        from tercel.offline import Engine

        return Engine
    raise AttributeError(f"module 'tercel' has no attribute {name!r}")
