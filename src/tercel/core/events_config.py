"""--kv-events-config, which is one JSON object with SGLang's keys."""

from typing import Annotated, Literal

import msgspec

from tercel.core.errors import LoadError

_Count = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
LOOPBACK_HOSTS = ("127.0.0.1", "[::1]")
WILDCARD_HOSTS = ("*", "0.0.0.0", "[::]")


class EventsConfig(msgspec.Struct, forbid_unknown_fields=True):
    publisher: Literal["zmq", "null"]  # required: in SGLang, leaving it out publishes nothing and says nothing
    endpoint: str = "tcp://127.0.0.1:5557"
    bind: bool | None = None
    replay_endpoint: str | None = "auto"
    buffer_steps: _Count = 10_000
    hwm: _Count = 100_000
    max_queue_size: _Count = 100_000  # without effect: the loop hands batches straight to ZeroMQ
    topic: str = ""
    format: Literal["default", "dynamo"] = "default"

    def __post_init__(self) -> None:
        address = tcp_address(self.endpoint)
        if self.bind is None:
            self.bind = address is None or address[0] in LOOPBACK_HOSTS + WILDCARD_HOSTS
        if self.replay_endpoint == "auto":  # replay reveals past prompts, so by default it is only on loopback
            self.replay_endpoint = f"tcp://{address[0]}:0" if address and address[0] in LOOPBACK_HOSTS else None

    def for_rank(self, rank: int) -> "EventsConfig":
        """The config of one data-parallel rank. As in SGLang, rank r adds r to a port, or _dp<r> to a name."""

        def shifted(endpoint: str) -> str:
            if address := tcp_address(endpoint):
                host, port = address
                return f"tcp://{host}:{port + rank if port else 0}"
            return f"{endpoint}_dp{rank}" if rank else endpoint

        replay_endpoint = self.replay_endpoint and shifted(self.replay_endpoint)
        return msgspec.structs.replace(self, endpoint=shifted(self.endpoint), replay_endpoint=replay_endpoint)


def read_events_config(text: str) -> EventsConfig | None:
    """Parse the flag's value. Returns None if nothing is to be published."""
    try:
        config = msgspec.json.decode(text, type=EventsConfig)
    except (msgspec.DecodeError, ValueError) as error:
        raise LoadError(f'--kv-events-config: {error}. The shortest valid value is {{"publisher": "zmq"}}') from None
    return config if config.publisher == "zmq" else None


def tcp_address(endpoint: str) -> tuple[str, int] | None:
    """The host and port, or None for another transport. Port 0 stands for any free one."""
    if not endpoint.startswith("tcp://"):
        return None
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    if not host or not (port == "*" or (port.isdecimal() and int(port) < 2**16)):
        raise ValueError(f"{endpoint} is not of the form tcp://HOST:PORT")
    return "127.0.0.1" if host == "localhost" else host, 0 if port == "*" else int(port)
