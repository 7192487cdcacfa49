"""`tercel dynamo`."""

from typing import Any

import typer

from tercel.cli.options import ConfigFile, Model, engine_config_for, with_flags
from tercel.core.config import EngineConfig
from tercel.fleet.dynamo.config import DynamoConfig
from tercel.protocol.flags import make_config
from tercel.server.config import ServerConfig

# Dynamo's frontend handles the clients and the routing, so a worker accepts these flags only at their defaults.
_FRONTEND_FLAGS = (
    "api_key",
    "allowed_origins",
    "incremental_streaming_output",
    "max_request_bytes",
    "client_timeout",
    "dp_size",
)


@with_flags(EngineConfig, ServerConfig, DynamoConfig, hidden=_FRONTEND_FLAGS)
def dynamo(context: typer.Context, model: Model = None, config: ConfigFile = None, **flags: Any) -> None:
    """Serve a model as a worker of NVIDIA Dynamo. --host and --port are for its health and metrics."""
    from tercel.fleet.dynamo.launch import launch

    engine = engine_config_for(context, model, flags)
    if engine.node_rank:
        from tercel.engine.ranks import run_node

        return run_node(engine, rank_module="tercel.cli.rank")
    launch(engine, make_config(ServerConfig, flags), make_config(DynamoConfig, flags), child_module="tercel.cli.child")
