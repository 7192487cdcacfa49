"""The server's `Service` for a fleet: the tokenizer and template on this machine, and the workers' limits."""

from dataclasses import replace

from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.core.info import EngineInfo
from tercel.fleet.card import Card
from tercel.fleet.client import FleetClient
from tercel.fleet.config import RouterConfig
from tercel.loader.folders import read_json
from tercel.loader.generation import read_generation_defaults
from tercel.loader.hub import find_text_files, is_cached
from tercel.loader.source import metadata_folder
from tercel.protocol.fields import Object, WireStruct, read_object
from tercel.server.service import Service


class WorkerFlags(WireStruct):
    """The flags in a worker's /server_info that say where its text files are, and how it uses them."""

    model_path: str | None = None
    tokenizer_path: str | None = None
    revision: str | None = None
    download_dir: str | None = None
    chat_template: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None


class TextConfig(WireStruct):
    vocab_size: int


def load_service(engine_client: FleetClient, config: RouterConfig, server_info: Object) -> Service:
    """Build the service from one worker's report. This may download the model's text files.

    The name, the template and the parsers are the worker's, unless the router has its own.
    """
    parsers = read_object("parsers", server_info.get("parsers", {}))  # SGLang and 0.1.0 have only the flags
    worker = WorkerFlags.read(server_info | parsers)
    name = config.tokenizer_path or worker.tokenizer_path or worker.model_path
    if name is None:
        raise LoadError("model_path is required")
    revision = worker.revision
    # Use the worker's download folder only if the files are in it. A path from another machine is not ours to write in.
    cache = worker.download_dir if is_cached(name, revision, worker.download_dir) else None
    folder = metadata_folder(find_text_files(name, revision, cache, progress=True))
    model = read_json(folder / "config.json")
    text_config = TextConfig.read(model.get("text_config") or model)
    end_tokens, sampling_defaults = read_generation_defaults(folder)
    info = EngineInfo(
        EngineConfig(worker.model_path or name),
        model_folder=str(folder),
        architecture=(model.get("architectures") or [""])[0],
        model_type=model.get("model_type", ""),
        vocab_size=text_config.vocab_size,
        eos_token_ids=end_tokens,
        sampling_defaults=sampling_defaults,
        context_length=0,  # these two follow the fleet, in `set_limits`
        max_total_tokens=0,
        instruction_set="",
        numerics_fingerprint="",
    )
    config = replace(
        config,
        served_model_name=config.served_model_name or engine_client.model,
        chat_template=config.chat_template or worker.chat_template,
    )
    service = Service(engine_client, info, config, is_router=True)
    # A worker reports its parsers whether a flag named them or it detected them. A named parser can behave differently
    # from a detected one, so only those that differ from the router's own detection are passed on as flags.
    named = {}
    for flag in ("tool_call_parser", "reasoning_parser"):
        parser = getattr(config, flag) or getattr(worker, flag)
        if parser not in (None, getattr(service.chat_format, flag)):
            named[flag] = parser
    return Service(engine_client, info, replace(config, **named), is_router=True) if named else service


def set_limits(service: Service, cards: list[Card]) -> None:
    """Set the service's limits from the ready workers' cards. A request is accepted if some worker can hold it."""
    info = service.info
    cards = [card for card in cards if card.role != "prefill"] or cards  # a prefill worker holds no whole request
    info.context_length = max(card.room for card in cards)
    info.max_total_tokens = max(sum(card.pool_tokens for card in cards), info.context_length, 1)
    info.config.page_size = cards[0].layout.page_size
    info.config.attn_dp_size = max(len(card.sources) for card in cards)
    running = sum(card.max_running * len(card.sources) for card in cards)
    service.set_capacity(running + service.config.max_queued_requests)
