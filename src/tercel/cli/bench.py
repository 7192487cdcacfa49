"""`tercel bench`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tercel.core.errors import TercelError

_LOCAL_SERVER = "http://127.0.0.1:30000"
_REPORT_VERSION = 1
_REPORTED_OPTIONS = ("per_category", "concurrency", "max_tokens", "temperature", "model")


def bench(
    context: typer.Context,
    urls: Annotated[
        list[str] | None, Argument(help=f"OpenAI-compatible servers, which take turns. Default: {_LOCAL_SERVER}.")
    ] = None,
    prompts: Annotated[
        Path | None, Option(help="A file of prompts: JSONL with messages, turns, prompt or text; or plain lines.")
    ] = None,
    per_category: Annotated[
        int | None, Option(min=1, help="Use a fixed sample of this many from each category.")
    ] = None,
    concurrency: Annotated[int, Option(min=1, max=4096, help="Requests open at once.")] = 1,
    max_tokens: Annotated[int, Option(min=1, help="The most output tokens of a request.")] = 128,
    temperature: Annotated[float, Option(min=0, help="The sampling temperature.")] = 0.0,
    model: Annotated[str | None, Option(help="The model to ask for. Default: each server's first.")] = None,
    api_key: Annotated[str | None, Option(help="Sent to every server.")] = None,
    timeout: Annotated[float, Option(min=0.001, help="Seconds of silence after which a request fails.")] = 600.0,
    report: Annotated[Path | None, Option(help="Also write the figures to this JSON file.")] = None,
    machine: Annotated[bool, Option("--machine", help="Measure this machine's cost curve, with no server.")] = False,
    threads: Annotated[int | None, Option(min=1, max=1024, help="For --machine. Default: every core.")] = None,
) -> None:
    """Measure time to first token, decode speed and throughput. Exits with 1 if any request fails."""
    if report is not None and (report.is_dir() or not report.parent.is_dir()):
        raise TercelError(f"--report {report} must be a file in a folder that exists")
    _refuse_unused_options(context, machine)
    if machine:
        _bench_machine(threads, report)
        return

    from rich.console import Console
    from rich.progress import Progress

    from tercel.bench.client import Endpoint
    from tercel.bench.load import as_query, fixed_sample, run_load
    from tercel.bench.report import json_report, text_report
    from tercel.text.prompt_file import read_prompts

    urls = urls or [_LOCAL_SERVER]
    if prompts is None:
        raise TercelError("give a file of prompts with --prompts")
    if len(set(urls)) < len(urls):
        raise TercelError("a URL is given twice")
    chosen = read_prompts(prompts)
    chosen = fixed_sample(chosen, per_category) if per_category else chosen
    queries = [as_query(prompt, max_tokens=max_tokens, temperature=temperature) for prompt in chosen]
    endpoints = [Endpoint(url, url, {"model": model} if model else {}) for url in urls]

    console = Console(stderr=True)
    # Drawn only between requests: an animation would take CPU time from a local server.
    with Progress(console=console, auto_refresh=False, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Requests", total=len(queries) * len(endpoints))
        timings = run_load(
            endpoints, queries, concurrency, api_key, timeout, lambda: progress.update(task, advance=1, refresh=True)
        )
    print(*text_report(timings), sep="\n")
    options = {name: context.params[name] for name in _REPORTED_OPTIONS}
    _write_report(report, json_report(timings, options | {"prompts": str(prompts)}))
    if any(timing.error for own in timings.values() for timing in own):
        raise typer.Exit(1)


def _refuse_unused_options(context: typer.Context, machine: bool) -> None:
    """Refuse an option that would be ignored. --threads needs --machine, which allows only that and --report."""
    for option in context.command.params:
        name = option.name or ""
        given = context.params[name] not in (option.default, None, (), [])
        if given and name not in ("machine", "report") and (name == "threads") != machine:
            raise TercelError(f"{option.opts[0]} cannot be used {'with' if machine else 'without'} --machine")


def _bench_machine(threads: int | None, report: Path | None) -> None:
    from tercel.bench.machine import describe_machine, measure_machine

    machine = measure_machine(threads)
    print(*describe_machine(machine), sep="\n")
    _write_report(report, {"machine": asdict(machine)})


def _write_report(path: Path | None, content: dict[str, Any]) -> None:
    if path is not None:
        try:
            path.write_text(json.dumps({"format_version": _REPORT_VERSION, **content}, indent=2) + "\n")
        except OSError as error:
            raise TercelError(f"cannot write {path}: {error.strerror}") from None
