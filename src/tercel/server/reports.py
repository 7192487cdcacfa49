"""What the routes that describe the server and its model say."""

import time
from dataclasses import asdict

from tercel.core.version import __version__
from tercel.protocol.fields import Object
from tercel.protocol.relay import RELAY_VERSION
from tercel.protocol.sglang import status
from tercel.server.rates import Rates
from tercel.server.service import Service

_FIRST_TOOL_PARSERS = ("hermes", "llama3", "smollm2")  # the tool parsers that release 0.1.0 can detect


def model_card(service: Service) -> Object:
    name = service.model.name
    card = {"id": name, "object": "model", "created": service.created, "owned_by": "tercel", "root": name}
    return card | {"parent": None, "max_model_len": service.info.room}


def models(service: Service) -> Object:
    return {"object": "list", "data": [model_card(service)]}


def model_info(service: Service) -> Object:
    return status.model_info(service.info) | {"served_model_name": service.model.name} | _parsers(service)


def server_info(service: Service) -> Object:
    report = status.server_info(service.info, service.engine_client.tracker.load)
    for state, rates in zip(report["internal_states"], service.metrics.ranks, strict=True):
        state["last_gen_throughput"] = rates.throughput
    secret = {"api_key": service.config.api_key and "<redacted>"}
    report |= asdict(service.config) | secret | {"served_model_name": service.model.name}
    report["weight_format"] = service.info.weight_format
    report["engine_stalled_seconds"] = service.engine_client.stalled_seconds
    return report | parser_report(service) | {"relay_version": RELAY_VERSION}


def parser_report(service: Service) -> Object:
    """The parsers, for /server_info. Those in use are under `parsers`.

    A router of 0.1.0 reads `tool_call_parser` and `reasoning_parser`, and exits on a name that it does not know. So
    those two keys hold what 0.1.0 would detect, unless a flag named the parser.
    """
    form = service.chat_format
    detected = {
        "tool_call_parser": form.tool_call_parser if form.tool_call_parser in _FIRST_TOOL_PARSERS else None,
        "reasoning_parser": "qwen3" if "</think>" in form.template_source else None,
    }
    parsers = _parsers(service)
    named = {flag: name for flag, name in parsers.items() if getattr(service.config, flag) not in (None, "auto")}
    return detected | named | {"parsers": parsers}


def loads(service: Service) -> Object:
    ranks = [_rank_load(service, dp_rank, rates) for dp_rank, rates in enumerate(service.metrics.ranks)]
    return {"timestamp": time.time(), "version": __version__, "loads": ranks}


def _rank_load(service: Service, dp_rank: int, rates: Rates) -> Object:
    load = rates.load
    return {name: value for name, (value, _) in service.metrics.gauges(rates).items()} | {
        "dp_rank": dp_rank,
        "num_waiting_reqs": load.waiting,
        "num_total_tokens": load.held_tokens + load.waiting_tokens,
        "max_running_requests": service.info.config.max_running_requests,
        "speculative": {"accept_length": rates.accept_length, "accept_rate": rates.accept_rate},
    }


def _parsers(service: Service) -> Object:
    return {
        "tool_call_parser": service.chat_format.tool_call_parser,
        "reasoning_parser": service.chat_format.reasoning_parser,
    }
