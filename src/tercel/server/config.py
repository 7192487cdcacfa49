"""The flags of `tercel serve` that are not the engine's."""

from dataclasses import dataclass

from tercel.core.config import flag
from tercel.core.errors import LoadError
from tercel.protocol.chat_config import ChatConfig
from tercel.server.origins import read_origins

_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")


@dataclass(slots=True)
class ServerConfig(ChatConfig):
    host: str = flag("127.0.0.1", "The address to listen on.")
    port: int = flag(30000, "The port to listen on. 0: any free port.", least=0, most=65535)
    api_key: str | None = flag(None, "Require this key, except on the health routes.", env="TERCEL_API_KEY")
    allowed_origins: str = flag("", "Web origins whose pages may call the API, separated by commas. *: all.")
    served_model_name: str | None = flag(None, "The model's name in replies. Default: its path.")
    incremental_streaming_output: bool = flag(False, "/generate streams only what is new.")
    max_queued_requests: int = flag(1024, "The most open requests beyond --max-running-requests.", least=0)
    max_request_bytes: int = flag(8 * 2**20, "The largest request body.", least=1)
    client_timeout: float = flag(60.0, "Seconds for a client to send its body or read a chunk.", least=0.1, most=1e6)
    watchdog_timeout: float = flag(300.0, "Seconds of silence after which the engine is hung.", least=0.1, most=1e6)
    drain_timeout: float = flag(30.0, "Seconds that open requests get after SIGTERM.", least=0.0, most=1e6)
    log_level: str = flag("info", "The least important messages to print.", choices=_LOG_LEVELS)
    log_requests: bool = flag(False, "Log a line for each HTTP request, without its text.")

    def __post_init__(self) -> None:
        self.log_level = self.log_level.lower()
        ChatConfig.__post_init__(self)
        if self.api_key == "":  # most likely an unset shell variable, and the user expects a guarded server
            raise LoadError("--api-key is empty")
        if self.api_key and not (self.api_key.isprintable() and self.api_key == self.api_key.strip()):
            raise LoadError("--api-key has a line break or an outer space, so no header can carry it")
        if not self.host:
            raise LoadError("--host is empty")
        read_origins(self.allowed_origins)
