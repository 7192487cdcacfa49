"""`tercel serve`."""

from typing import Any

import typer

from tercel.cli.options import ConfigFile, Model, engine_config_for, with_flags
from tercel.core.config import EngineConfig
from tercel.fleet.config import RouterConfig
from tercel.protocol.flags import make_config
from tercel.server.config import ServerConfig


@with_flags(EngineConfig, ServerConfig)
def serve(context: typer.Context, model: Model = None, config: ConfigFile = None, **flags: Any) -> None:
    """Serve a model over the OpenAI, Anthropic and SGLang APIs."""
    from tercel.server.launch import launch

    engine = engine_config_for(context, model, flags)
    if engine.node_rank:
        from tercel.engine.ranks import run_node

        run_node(engine, rank_module="tercel.cli.rank")
    elif engine.dp_size == 1:
        launch(engine, make_config(ServerConfig, flags), child_module="tercel.cli.child")
    else:
        from tercel.fleet.launch import launch_replicas

        launch_replicas(engine, make_config(RouterConfig, flags), replica_module="tercel.cli.replica")
