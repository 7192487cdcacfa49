"""Starts a Dynamo worker: checks the flags, sets Dynamo's environment, and starts the engine process."""

import asyncio
import contextlib
import importlib.util
import json
import logging
import os
from dataclasses import replace
from pathlib import Path

from tercel.core.config import EngineConfig, as_option
from tercel.core.errors import LoadError
from tercel.core.events_config import read_events_config
from tercel.core.run_folder import RunFolder
from tercel.engine.process import EngineProcess
from tercel.fleet.dynamo.config import DynamoConfig
from tercel.server.config import ServerConfig

logger = logging.getLogger("tercel")

_DEFAULTS = ServerConfig()
_HIGHEST_PORT = 2**15 - 1  # Dynamo reads it as a signed 16-bit number
_FRONTEND_FLAGS = ("api_key", "allowed_origins", "incremental_streaming_output", "max_request_bytes", "client_timeout")
_ADDRESS_VARIABLES = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST")
_DYNAMO_LOG_LEVELS = {"debug": "info", "info": "warn", "warning": "warn"}  # its "info" has several lines a request


def launch(engine: EngineConfig, server: ServerConfig, config: DynamoConfig, child_module: str) -> None:
    """Serve until told to stop. Raises `TercelError` if the worker cannot start or join, or its engine dies."""
    logging.getLogger().setLevel(server.log_level.upper())
    for name in _FRONTEND_FLAGS:
        if getattr(server, name) != getattr(_DEFAULTS, name):
            raise LoadError(f"{as_option(name)} is not supported under Dynamo: clients talk to its frontend")
    if config.use_engine_tokenizer and engine.disaggregation_mode != "null":
        raise LoadError("--disaggregation-mode excludes --use-engine-tokenizer: Dynamo hands off only tokens")
    if engine.dp_size > 1:
        raise LoadError("--dp-size is not supported under Dynamo, which is the router: start that many workers")
    if server.port > _HIGHEST_PORT:
        raise LoadError(f"--port must be at most {_HIGHEST_PORT} under Dynamo, or 0 for any free port")
    if importlib.util.find_spec("dynamo") is None:
        raise LoadError('Dynamo is not installed; in a checkout of Tercel, run: pip install ".[dynamo]"')
    _set_environment(server)
    # All workers of a model must share one key scheme, so the drafter must not depend on what a machine has on disk.
    engine = replace(engine, disable_draft_search=True)
    with contextlib.closing(RunFolder()) as folder:
        if not config.use_engine_tokenizer:
            engine = _with_events(engine, folder.path)
        with contextlib.closing(EngineProcess(engine, child_module)) as process:
            from tercel.fleet.dynamo.lifecycle import serve

            asyncio.run(serve(process, server, config, engine.disaggregation_mode, folder.path))


def _with_events(engine: EngineConfig, folder: Path) -> EngineConfig:
    """The config with KV events on, for Dynamo to read: by default on a socket that only this user can reach."""
    if engine.kv_events_config is None:
        if engine.nnodes > 1:
            raise LoadError("with --nnodes, give every node a --kv-events-config whose endpoint this one can reach")
        private = {"publisher": "zmq", "endpoint": f"ipc://{folder}/events", "format": "dynamo"}
        return replace(engine, kv_events_config=json.dumps(private))
    events = read_events_config(engine.kv_events_config)
    if events and not events.bind:
        raise LoadError('--kv-events-config: Dynamo connects to the endpoint, so it needs "bind": true')
    return engine


def _set_environment(server: ServerConfig) -> None:
    """Set Dynamo's variables. One that is already set, as by its Kubernetes operator, wins over a flag's default."""
    variables = os.environ
    variables.setdefault("DYN_LOG", _DYNAMO_LOG_LEVELS.get(server.log_level, "error"))
    for variable, name in (("DYN_SYSTEM_HOST", "host"), ("DYN_SYSTEM_PORT", "port")):
        if variable not in variables or getattr(server, name) != getattr(_DEFAULTS, name):
            variables[variable] = str(getattr(server, name))
    host = variables["DYN_SYSTEM_HOST"]
    if host not in ("0.0.0.0", "::"):  # else Dynamo finds the machine's address
        for variable in _ADDRESS_VARIABLES:
            variables.setdefault(variable, host)
        if "DYN_ZMQ_BROKER_URL" not in variables and variables.get("DYN_EVENT_PLANE", "zmq") == "zmq":
            logger.warning("Without DYN_ZMQ_BROKER_URL, Dynamo publishes block hashes and load on every interface")
