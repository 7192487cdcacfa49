"""`tercel route`."""

from typing import Any

from tercel.cli.options import with_flags
from tercel.fleet.config import RouterConfig


@with_flags(RouterConfig)
def route(**flags: Any) -> None:
    """Serve one API in front of several Tercel or SGLang workers."""
    config = RouterConfig(**flags)

    from tercel.fleet.launch import launch_router

    launch_router(config)
