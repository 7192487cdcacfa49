"""What the router needs to know of one worker, read from its /server_info."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from tercel.cache.keys import scheme_of
from tercel.core.errors import RequestError
from tercel.core.events_config import LOOPBACK_HOSTS, WILDCARD_HOSTS
from tercel.fleet.index import Layout
from tercel.protocol.fields import Fields, Object
from tercel.server.relay import RELAY_VERSION

_MOST = 2**31 - 1
_LOCAL = (*LOOPBACK_HOSTS, "localhost")


@dataclass(frozen=True, slots=True)
class EventSource:
    endpoint: str
    replay_endpoint: str | None
    topic: str
    boot_id: str | None  # of a Tercel worker, which also serves snapshots


@dataclass(frozen=True, slots=True)
class Card:
    """A worker whose card has changed has restarted."""

    model: str
    room: int  # the most tokens in one request
    pool_tokens: int
    max_running: int  # for each of `sources`
    layout: Layout
    sources: tuple[EventSource | None, ...]  # one for each data-parallel rank, which has a cache of its own
    fingerprint: str | None  # set if the worker speaks our /relay
    original_logprobs: bool
    incremental: bool  # how its /generate streams
    role: str = "null"  # its --disaggregation-mode
    pairing: Object | None = None  # a prefill and a decode worker pair if theirs are equal

    def can_continue(self, other: "Card") -> bool:
        """Whether this worker would repeat the other's tokens and logprobs."""
        same = (self.fingerprint, self.original_logprobs) == (other.fingerprint, other.original_logprobs)
        return same and self.fingerprint is not None


def read_card(url: str, server_info: Object) -> Card:
    """Raises `RequestError`, which names the field at fault."""
    info = Fields(server_info)
    events = info.child("kv_events")
    states = info.children("internal_states") or [Fields({})]
    page_size = events.count("block_size", 1, 2**16) or info.count("page_size", 1, 2**16, 1)
    ranks = events.count("dp_size", 1, 1024, 1)
    publishes = events.values and not info.get("disable_radix_cache", bool, False)
    pools = max(len(states), ranks)  # without events, a worker's ranks count as one, and it picks among them itself
    speaks_relay = server_info.get("relay_version") == RELAY_VERSION
    role = info.get("disaggregation_mode", str, "null")
    if role != "null" and not speaks_relay:
        raise RequestError("disaggregation_mode is supported only on workers of this version of Tercel")
    return Card(
        model=info.get("served_model_name", str) or info.require("model_path", str),
        room=info.require("max_req_len", int),
        pool_tokens=info.count("max_total_num_tokens", 0, _MOST, 0) * pools,
        max_running=states[0].count("effective_max_running_requests_per_dp", 1, _MOST, 48) * (pools // ranks),
        layout=Layout(scheme_of(server_info.get("speculative_algorithm")), page_size),
        sources=read_sources(str(urlsplit(url).hostname), events) if publishes else (None,) * ranks,
        fingerprint=info.get("numerics_fingerprint", str) if speaks_relay else None,
        original_logprobs=info.get("return_original_logprob", bool, False),
        incremental=info.get("incremental_streaming_output", bool, False),
        role=role,
        pairing=info.get("disaggregation_pairing", Object),
    )


def read_sources(worker_host: str, events: Fields) -> tuple[EventSource, ...]:
    """Where each rank publishes, from the `kv_events` of a worker that we reach at `worker_host`."""
    return tuple(_source(worker_host, events, rank) for rank in range(events.count("dp_size", 1, 1024, 1)))


def _source(worker_host: str, events: Fields, rank: int) -> EventSource:
    if rank < len(listed := events.children("ranks") or []):  # Tercel describes each rank's own publisher
        events = listed[rank]
        rank = 0
    host = _bracketed(events.require("endpoint_host", str))
    worker_host = _bracketed(worker_host)
    if host in WILDCARD_HOSTS or (host in _LOCAL and worker_host not in _LOCAL):  # the worker's machine, not ours
        host = worker_host
    port = events.require("endpoint_port_base", int)
    replay_port = events.get("replay_endpoint_port_base", int)
    replay = None if replay_port is None else f"tcp://{host}:{replay_port + rank}"
    return EventSource(f"tcp://{host}:{port + rank}", replay, events.get("topic", str, ""), events.get("boot_id", str))


def _bracketed(host: str) -> str:
    return f"[{host.strip('[]')}]" if ":" in host else host
