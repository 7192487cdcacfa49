"""`tercel chat`: its options. The work is in `chat_run`, which is slow to import."""

from typing import Annotated, Any

import typer
from typer import Option

from tercel.cli.answer_flags import AnswerFlags
from tercel.cli.options import SERVING_FLAGS, ConfigFile, Model, engine_config_for, with_flags
from tercel.core.config import EngineConfig
from tercel.protocol.chat_config import ChatConfig
from tercel.protocol.flags import make_config


@with_flags(
    EngineConfig, ChatConfig, AnswerFlags, without=(*SERVING_FLAGS, "return_original_logprob", "tool_call_parser")
)
def chat(
    context: typer.Context,
    model: Model = None,
    config: ConfigFile = None,
    max_tokens: Annotated[
        int | None, Option(help="The longest answer. Default: what fits.", min=1, rich_help_panel="Answers")
    ] = None,
    reasoning_effort: Annotated[
        str | None, Option(help="As in a chat request. none: no thinking.", rich_help_panel="Answers")
    ] = None,
    **flags: Any,
) -> None:
    """Talk to a model in the terminal."""
    engine = engine_config_for(context, model, flags)

    from tercel.cli.chat_run import talk

    talk(engine, make_config(ChatConfig, flags), make_config(AnswerFlags, flags), max_tokens, reasoning_effort)
