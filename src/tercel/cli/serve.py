"""`tercel serve`."""

from typing import Annotated, Any

import typer

from tercel.cli.options import take_engine_config, with_flags
from tercel.core.config import EngineConfig
from tercel.fleet.config import RouterConfig
from tercel.server.config import ServerConfig


@with_flags(EngineConfig, ServerConfig)
def serve(
    model: Annotated[str | None, typer.Argument(help="A hub name, a folder or a GGUF file.")] = None, **flags: Any
) -> None:
    """Serve a model over the OpenAI and SGLang APIs."""
    from tercel.server.launch import launch

    engine = take_engine_config(model, flags)
    if engine.node_rank:
        from tercel.engine.ranks import run_node

        run_node(engine, rank_module="tercel.cli.rank")
    elif engine.dp_size == 1:
        launch(engine, ServerConfig(**flags), child_module="tercel.cli.child")
    else:
        from tercel.fleet.launch import launch_replicas

        launch_replicas(engine, RouterConfig(**flags), replica_module="tercel.cli.replica")
