"""Starting and stopping the server's two processes."""

import contextlib
import ipaddress
import logging
import socket
import sys

from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.engine.process import EngineProcess
from tercel.server.config import ServerConfig
from tercel.server.open_files import BACKLOG, raise_file_limit
from tercel.server.origins import ANY_ORIGIN, read_origins

logger = logging.getLogger("tercel")


def launch(engine: EngineConfig, config: ServerConfig, child_module: str) -> None:
    """Serve until told to stop. Raises `TercelError` if the engine cannot start, or dies."""
    logging.getLogger().setLevel(config.log_level.upper())
    with listen(config) as listener, contextlib.closing(EngineProcess(engine, child_module)) as process:
        from tercel.server.lifecycle import serve  # the HTTP stack is imported while the child loads the model

        serve(listener, process, config)


def listen(config: ServerConfig) -> socket.socket:
    """Raise the limit on open files, and open the server's port. Raises `LoadError` if the port cannot be opened."""
    raise_file_limit()
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server((config.host, config.port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:  # TypeError: a host name that cannot be encoded
        raise LoadError(f"cannot listen on {config.host} port {config.port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit these options
    if sys.platform == "linux":  # time out a client that never reads, or its unsent bytes would stay in memory
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(config.client_timeout * 1000))
    warn_if_exposed(listener.getsockname()[0], config)
    return listener


def warn_if_exposed(address: str, config: ServerConfig) -> None:
    if config.api_key is None and not ipaddress.ip_address(address).is_loopback:
        logger.warning("Listening on %s without --api-key: anyone who can reach it can use this server", address)
    if config.api_key is None and ANY_ORIGIN in read_origins(config.allowed_origins):
        logger.warning("--allowed-origins is * without --api-key: any page that you visit can use this server")
