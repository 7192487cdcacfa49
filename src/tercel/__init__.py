"""Tercel, an LLM server built around speculative decoding. Names that `__all__` does not list are private."""

from tercel.core.errors import LoadError, RequestError, TercelError

__version__ = "0.1.0"
__all__ = ["LoadError", "RequestError", "TercelError", "__version__"]
