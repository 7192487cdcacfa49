"""`tercel route`."""

from typing import Any

from tercel.cli.options import ConfigFile, with_flags
from tercel.fleet.config import RouterConfig


@with_flags(RouterConfig)
def route(config: ConfigFile = None, **flags: Any) -> None:
    """Serve one API in front of several Tercel or SGLang workers."""
    from tercel.fleet.launch import launch_router

    launch_router(RouterConfig(**flags))
