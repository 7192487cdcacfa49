"""`tercel generate`: its options. The work is in `generate_run` and `batch_run`, which are slow to import."""

import logging
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tercel.cli.answer_flags import AnswerFlags
from tercel.cli.options import SERVING_FLAGS, ConfigFile, Model, engine_config_for, with_flags
from tercel.core.config import EngineConfig, as_option
from tercel.core.errors import TercelError
from tercel.protocol.chat_config import ChatConfig
from tercel.protocol.flags import make_config
from tercel.text.user_file import STANDARD_INPUT, read_user_text, standard_input

logger = logging.getLogger("tercel")


@with_flags(EngineConfig, ChatConfig, AnswerFlags, hidden=SERVING_FLAGS)
def generate(
    context: typer.Context,
    model: Model = None,
    prompt: Annotated[str | None, Argument(help="A user's message. Default: standard input.")] = None,
    config: ConfigFile = None,
    input_file: Annotated[
        Path | None, Option("--input", help="Prompts as JSONL or lines, or an OpenAI batch file. -: standard input.")
    ] = None,
    output: Annotated[Path | None, Option(help="Where --input's answers go. Default: standard output.")] = None,
    record_settings: Annotated[
        bool, Option("--record-settings", help="Apply each record's own schema, tools, stop strings and sampling.")
    ] = False,
    raw: Annotated[bool, Option("--raw", help="Continue PROMPT as it is, with no chat template.")] = False,
    max_tokens: Annotated[
        int, Option(help="The longest answer, if the context allows.", min=1, rich_help_panel="Answers")
    ] = 512,
    **flags: Any,
) -> None:
    """Stream one answer to the terminal, or answer a file of prompts."""
    if flags["model_path"] is not None and prompt is None and input_file is None:  # the one argument is the prompt
        prompt = model
        model = None
    engine = engine_config_for(context, model, flags)
    chat = make_config(ChatConfig, flags)
    answers = make_config(AnswerFlags, flags)
    if input_file is None:
        if output is not None or record_settings:
            raise TercelError(f"{'--record-settings' if record_settings else '--output'} needs --input")
        if raw and answers.system is not None:
            raise TercelError("--system needs the chat template, which --raw leaves out")
        if raw and chat.chat_template is not None:
            logger.warning("--chat-template is ignored: --raw leaves the template out")
        _warn_of_parsers(chat)
        text = _read_prompt(raw) if prompt in (None, STANDARD_INPUT) else prompt

        from tercel.cli.generate_run import answer_prompt

        return answer_prompt(engine, chat, answers, max_tokens, text, raw)
    if prompt is not None:
        raise TercelError("give either a prompt or --input FILE")
    if raw:
        raise TercelError("--raw is for one prompt; in a file, records with `prompt` or `text` are raw")

    from tercel.cli.batch_run import answer_file
    from tercel.cli.batches import open_batch

    source = context.get_parameter_source("max_tokens")
    limit_was_given = source is not None and source.name != "DEFAULT"
    batch = open_batch(input_file, answers, max_tokens, limit_was_given, record_settings)
    if batch.verbatim:
        _warn_of_parsers(chat)
    answer_file(engine, chat, batch, output)


def _warn_of_parsers(chat: ChatConfig) -> None:
    """Warn that the parser flags have no effect. They are no error, since a server may share the config file."""
    for name in ("tool_call_parser", "reasoning_parser"):
        if getattr(chat, name) is not None:
            logger.warning("%s is ignored: only --record-settings and OpenAI's batches parse replies", as_option(name))


def _read_prompt(raw: bool) -> str:
    """The prompt on standard input, without the line break that `echo` and editors add."""
    if standard_input().isatty():
        print("Type the prompt, and end it with Ctrl-D.", file=sys.stderr)
    text = read_user_text(STANDARD_INPUT)
    if not text.strip():
        raise TercelError("standard input is empty: give either a prompt or --input FILE")
    return text.removesuffix("\n") if raw else text.strip()
