"""`tercel dynamo`."""

from dataclasses import fields
from typing import Annotated, Any

import typer

from tercel.cli.options import take_engine_config, with_flags
from tercel.core.config import EngineConfig
from tercel.fleet.dynamo.config import DynamoConfig
from tercel.server.config import ServerConfig


@with_flags(EngineConfig, ServerConfig, DynamoConfig)
def dynamo(
    model: Annotated[str | None, typer.Argument(help="A hub name, a folder or a GGUF file.")] = None, **flags: Any
) -> None:
    """Serve a model as a worker of NVIDIA Dynamo. --host and --port are for its health and metrics."""
    from tercel.fleet.dynamo.launch import launch

    engine = take_engine_config(model, flags)
    if engine.node_rank:
        from tercel.engine.ranks import run_node

        return run_node(engine, rank_module="tercel.cli.rank")
    config = DynamoConfig(**{entry.name: flags.pop(entry.name) for entry in fields(DynamoConfig)})
    launch(engine, ServerConfig(**flags), config, child_module="tercel.cli.child")
