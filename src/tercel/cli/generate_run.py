"""What `tercel generate` does. Answers go to standard output, and everything else to standard error."""

import contextlib
import json
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tercel.core.config import EngineConfig
from tercel.core.errors import RequestError, TercelError
from tercel.core.request import SamplingParams
from tercel.engine.build import build_engine
from tercel.engine.thread import EngineThread, refuse_role
from tercel.protocol import batch
from tercel.protocol.events import Generation, Output
from tercel.protocol.model import ServedModel
from tercel.text.prompt_file import PromptRecord, read_prompts

logger = logging.getLogger("tercel")


class _Session:
    """An engine in this process, and the sampling parameters that every prompt gets."""

    def __init__(self, config: EngineConfig, sampling: dict[str, Any]) -> None:
        SamplingParams(**sampling)  # a bad value should not wait for the model to load
        refuse_role(config)
        loop = build_engine(config, progress=True)
        info = loop.info
        self._sampling = SamplingParams(**{**info.sampling_defaults, **sampling})
        self._model = ServedModel.in_process(info, loop.tokenizer)
        self.engine = EngineThread(loop)

    def prepare(self, index: int, prompt: PromptRecord) -> Generation:
        return self._model.prepare(batch.read_record(index, prompt, self._sampling))

    def acceptance(self) -> str:
        load = self.engine.tracker.load
        per_pass = 1 + load.accepted_drafts / max(load.verify_count, 1)
        return f"{load.accepted_drafts} of {load.proposed_drafts} drafts accepted, {per_pass:.2f} tokens per pass"

    def close(self) -> None:
        self.engine.stop()


def answer_prompt(config: EngineConfig, sampling: dict[str, Any], text: str, raw: bool) -> None:
    with contextlib.closing(_Session(config, sampling)) as session:
        generation = session.prepare(
            0, PromptRecord(prompt=text) if raw else PromptRecord([{"role": "user", "content": text}])
        )
        started = time.perf_counter()
        arrivals = []
        for delta in session.engine.deltas(generation.requests):
            arrivals += [time.perf_counter()] * len(delta.token_ids)
            event = generation.push(delta)
            print(event.text, end="\n" if event.finish else "", flush=True)
        speed = f"{(len(arrivals) - 1) / (arrivals[-1] - arrivals[0]):.1f} tokens/s; " if len(set(arrivals)) > 1 else ""
        first = f"the first after {arrivals[0] - started:.2f} s"
        print(f"\n{len(arrivals)} tokens, {first}; {speed}{session.acceptance()}", file=sys.stderr)


def answer_file(config: EngineConfig, sampling: dict[str, Any], path: Path, output: Path | None) -> None:
    prompts = read_prompts(path)
    if output is not None and output.exists() and output.samefile(path):
        raise TercelError("--output would overwrite --input")
    if unused := batch.unapplied_keys(prompts):
        logger.warning("%s has keys that are copied to the answers, but not applied: %s", path, ", ".join(unused))
    with contextlib.closing(_Session(config, sampling)) as session:
        outputs = []
        for index, prompt in enumerate(prompts):
            try:
                outputs += session.prepare(index, prompt).outputs
            except RequestError as error:
                raise TercelError(f"{path}, line {prompt.line}: {error}") from None
        started = time.perf_counter()
        with _open_output(output) as file:
            for index, finished in enumerate(_finish_in_order(session.engine, outputs)):
                record = batch.answer_record(index, prompts[index], finished)
                print(json.dumps(record), file=file or sys.stdout, flush=True)
        tokens = session.engine.tracker.load.generated_tokens
        seconds = time.perf_counter() - started
        speed = f"{tokens} tokens in {seconds:.1f} s; {tokens / seconds:.1f} tokens/s"
        print(f"{len(prompts)} prompts, {speed}; {session.acceptance()}", file=sys.stderr)


def _finish_in_order(engine: EngineThread, outputs: list[Output]) -> Iterator[Output]:
    """Yield each output as soon as it and all before it are finished, so that an interrupted run keeps them."""
    generation = Generation(outputs)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    written = 0
    # On a terminal, printed answers must pass through the progress bar, which would otherwise draw over them.
    with Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("Generating", total=len(outputs))
        for delta in engine.deltas(generation.requests):
            if generation.push(delta).finish is not None:
                bar.advance(task)
            while written < len(outputs) and outputs[written].finish:
                yield outputs[written]
                written += 1


def _open_output(path: Path | None) -> contextlib.AbstractContextManager[TextIO | None]:
    try:
        return contextlib.nullcontext() if path is None else path.open("w", encoding="utf-8")
    except OSError as error:
        raise TercelError(f"cannot write {path}: {error.strerror}") from None
