"""`tercel generate`: its options. The work is in `generate_run`, which is slow to import."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tercel.cli.options import take_engine_config, with_flags
from tercel.core.config import EngineConfig
from tercel.core.errors import TercelError


@with_flags(EngineConfig)
def generate(
    model: Annotated[str | None, typer.Argument(help="A hub name, a folder or a GGUF file.")] = None,
    prompt: Annotated[str | None, typer.Argument(help="A user's message.")] = None,
    input_file: Annotated[Path | None, typer.Option("--input", help="A file of prompts: JSONL, or lines.")] = None,
    output: Annotated[Path | None, typer.Option(help="Where --input's answers go. Default: standard output.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue PROMPT as it is, with no chat template.")] = False,
    max_tokens: Annotated[int, typer.Option(help="The longest answer, if the context allows.", min=1)] = 512,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. Default: the model's, or 1.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Default: the model's, or 1.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    **flags: Any,
) -> None:
    """Stream one answer to the terminal, or answer a file of prompts."""
    from tercel.cli import generate_run

    if flags["model_path"] is not None and prompt is None:  # the one positional argument is the prompt
        prompt = model
        model = None
    config = take_engine_config(model, flags)
    if (prompt is None) == (input_file is None):
        raise TercelError("give either a prompt or --input FILE")
    if output is not None and input_file is None:
        raise TercelError("--output needs --input")
    if raw and input_file is not None:
        raise TercelError("--raw is for one prompt; in a file, records with `prompt` or `text` are raw")
    given = {"max_new_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "sampling_seed": seed}
    sampling = {name: value for name, value in given.items() if value is not None}
    if prompt is not None:
        generate_run.answer_prompt(config, sampling, prompt, raw)
    elif input_file is not None:
        generate_run.answer_file(config, sampling, input_file, output)
