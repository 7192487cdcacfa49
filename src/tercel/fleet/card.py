"""A worker's card: what the router needs to know of one worker, read from its /server_info."""

from dataclasses import dataclass
from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta, field

from tercel.cache.keys import scheme_of
from tercel.core.errors import RequestError
from tercel.core.events_config import LOOPBACK_HOSTS, WILDCARD_HOSTS
from tercel.fleet.prefix_index import Layout
from tercel.protocol.fields import Object, WireStruct
from tercel.protocol.relay import RELAY_VERSION

_MOST = 2**31 - 1
_LOCAL = (*LOOPBACK_HOSTS, "localhost")

PageSize = Annotated[int, Meta(ge=1, le=2**16)]


class RankState(WireStruct):
    effective_max_running_requests_per_dp: Annotated[int, Meta(ge=1, le=_MOST)] = 48


class ServerInfo(WireStruct):
    """The part of a worker's /server_info that goes on its card. Tercel's and SGLang's both fit."""

    max_req_len: int
    model_path: str | None = None
    served_model_name: str = ""
    max_total_num_tokens: Annotated[int, Meta(ge=0, le=_MOST)] = 0
    page_size: PageSize = 1
    internal_states: list[RankState] = field(default_factory=list)
    kv_events: Object = field(default_factory=dict)  # `KvEvents` and a `Publisher`, or empty
    disable_radix_cache: bool = False
    max_mamba_cache_size: int | None = None
    speculative_algorithm: object = None
    return_original_logprob: bool = False
    incremental_streaming_output: bool = False
    disaggregation_mode: str = "null"
    # Only Tercel has these:
    relay_version: object = None
    numerics_fingerprint: str | None = None
    disaggregation_pairing: Object | None = None


class Liveness(WireStruct):
    """The part of /server_info that tells a hung engine from a busy one. SGLang and 0.1.0 lack it."""

    engine_stalled_seconds: float | None = None


class KvEvents(WireStruct):
    block_size: PageSize | None = None
    dp_size: Annotated[int, Meta(ge=1, le=1024)] = 1
    ranks: list[Object] = field(default_factory=list)  # Tercel describes each rank's own `Publisher`


class Publisher(WireStruct):
    endpoint_host: str
    endpoint_port_base: int
    replay_endpoint_port_base: int | None = None
    topic: str = ""
    boot_id: str | None = None


@dataclass(frozen=True, slots=True)
class EventSource:
    """Where one cache publishes its KV events."""

    endpoint: str
    replay_endpoint: str | None
    topic: str
    boot_id: str | None  # of a Tercel worker, which also serves snapshots


@dataclass(frozen=True, slots=True)
class Card:
    """A worker's model, limits and caches. A worker whose card has changed has restarted."""

    model: str
    room: int  # the most tokens in one request
    pool_tokens: int
    max_running: int  # for each of `sources`
    layout: Layout
    sources: tuple[EventSource | None, ...]  # one for each data-parallel rank, which has a cache of its own
    fingerprint: str | None  # its numerics fingerprint, or None unless it speaks this release's /relay
    original_logprobs: bool
    incremental: bool  # whether its /generate streams only what is new
    role: str = "null"  # its --disaggregation-mode
    pairing: Object | None = None  # a prefill and a decode worker pair if theirs are equal
    recurrent: bool = False  # it resumes only from snapshots, so a hit may be shorter than the blocks that it holds

    def can_continue(self, other: "Card") -> bool:
        """Whether this worker would repeat the other's tokens and logprobs."""
        same = (self.fingerprint, self.original_logprobs) == (other.fingerprint, other.original_logprobs)
        return same and self.fingerprint is not None


def read_card(url: str, server_info: Object) -> Card:
    """The card of the worker at `url`. Raises `RequestError`, which names the field at fault."""
    info = ServerInfo.read(server_info)
    events = KvEvents.read(info.kv_events, "kv_events")
    speaks_relay = info.relay_version == RELAY_VERSION
    if info.disaggregation_mode != "null" and not speaks_relay:
        raise RequestError("disaggregation_mode is supported only on workers of this version of Tercel")
    model = info.served_model_name or info.model_path
    if model is None:
        raise RequestError("model_path is required")
    states = info.internal_states or [RankState()]
    # Without events, a worker's ranks count as one cache, and the worker picks among them itself.
    pools = max(len(states), events.dp_size)
    publishes = info.kv_events and not info.disable_radix_cache
    return Card(
        model=model,
        room=info.max_req_len,
        pool_tokens=info.max_total_num_tokens * pools,
        max_running=states[0].effective_max_running_requests_per_dp * (pools // events.dp_size),
        layout=Layout(scheme_of(info.speculative_algorithm), events.block_size or info.page_size),
        sources=read_sources(str(urlsplit(url).hostname), info.kv_events) if publishes else (None,) * events.dp_size,
        fingerprint=info.numerics_fingerprint if speaks_relay else None,
        original_logprobs=info.return_original_logprob,
        incremental=info.incremental_streaming_output,
        role=info.disaggregation_mode,
        pairing=info.disaggregation_pairing,
        recurrent=bool(info.max_mamba_cache_size),
    )


def read_sources(worker_host: str, kv_events: Object) -> tuple[EventSource, ...]:
    """Where each data-parallel rank publishes, from the `kv_events` of a worker that we reach at `worker_host`."""
    events = KvEvents.read(kv_events, "kv_events")
    sources = []
    for dp_rank in range(events.dp_size):
        if dp_rank < len(events.ranks):
            publisher = Publisher.read(events.ranks[dp_rank], f"kv_events.ranks[{dp_rank}]")
            sources.append(_source(worker_host, publisher, port_offset=0))
        else:
            sources.append(_source(worker_host, Publisher.read(kv_events, "kv_events"), port_offset=dp_rank))
    return tuple(sources)


def _source(worker_host: str, publisher: Publisher, port_offset: int) -> EventSource:
    host = _bracketed(publisher.endpoint_host)
    worker_host = _bracketed(worker_host)
    # A wildcard or loopback address means the worker's machine, which may not be the router's.
    if host in WILDCARD_HOSTS or (host in _LOCAL and worker_host not in _LOCAL):
        host = worker_host
    endpoint = f"tcp://{host}:{publisher.endpoint_port_base + port_offset}"
    replay_port = publisher.replay_endpoint_port_base
    replay_endpoint = None if replay_port is None else f"tcp://{host}:{replay_port + port_offset}"
    return EventSource(endpoint, replay_endpoint, publisher.topic, publisher.boot_id)


def _bracketed(host: str) -> str:
    return f"[{host.strip('[]')}]" if ":" in host else host
