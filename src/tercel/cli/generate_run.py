"""What `tercel generate` does. Answers go to standard output, and everything else to standard error."""

import contextlib
import json
import logging
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tercel.core.config import EngineConfig
from tercel.core.errors import RequestError, TercelError
from tercel.core.request import Request, SamplingParams
from tercel.engine.build import build_engine
from tercel.engine.thread import EngineThread, refuse_role
from tercel.protocol.requests import RequestReader
from tercel.protocol.sampling import SAMPLING_KEYS
from tercel.text.chat_template import ChatTemplate
from tercel.text.prompt_file import Prompt, read_prompts

logger = logging.getLogger("tercel")

FORMAT_VERSION = 1  # of the answers that --input writes
# Keys of a record that look as if they steered its answer.
_REQUEST_KEYS = SAMPLING_KEYS | {"max_tokens", "sampling_params", "seed", "response_format", "system", "tools"}


class _Session:
    def __init__(self, config: EngineConfig, sampling: dict[str, Any]) -> None:
        SamplingParams(**sampling)  # a bad value should not wait for the model to load
        refuse_role(config)
        loop = build_engine(config, progress=True)
        info = loop.info
        self._sampling = SamplingParams(**{**info.sampling_defaults, **sampling})
        self._reader = RequestReader(info, loop.tokenizer)
        self._template = ChatTemplate(info.model_folder)
        self.engine = EngineThread(loop)

    def request(self, rid: str, prompt: Prompt) -> Request:
        if prompt.messages is None:
            ids = self._reader.encode(prompt.prompt or "")
        else:
            ids = self._reader.encode(self._template.render(prompt.messages), add_special_tokens=False)
        length = min(self._sampling.max_new_tokens or 1, max(self.engine.info.room - len(ids), 1))
        request = Request(rid, ids, replace(self._sampling, max_new_tokens=length))
        self.engine.info.check(request)
        return request

    def acceptance(self) -> str:
        load = self.engine.tracker.load
        per_pass = 1 + load.accepted_drafts / max(load.verify_count, 1)
        return f"{load.accepted_drafts} of {load.proposed_drafts} drafts accepted, {per_pass:.2f} tokens per pass"

    def close(self) -> None:
        self.engine.stop()


def answer_prompt(config: EngineConfig, sampling: dict[str, Any], text: str, raw: bool) -> None:
    with contextlib.closing(_Session(config, sampling)) as session:
        request = session.request("0", Prompt(prompt=text) if raw else Prompt([{"role": "user", "content": text}]))
        started = time.perf_counter()
        arrivals = []
        for delta in session.engine.deltas([request]):
            arrivals += [time.perf_counter()] * len(delta.token_ids)
            print(delta.text, end="\n" if delta.finish else "", flush=True)
        speed = f"{(len(arrivals) - 1) / (arrivals[-1] - arrivals[0]):.1f} tokens/s; " if len(set(arrivals)) > 1 else ""
        first = f"the first after {arrivals[0] - started:.2f} s"
        print(f"\n{len(arrivals)} tokens, {first}; {speed}{session.acceptance()}", file=sys.stderr)


def answer_file(config: EngineConfig, sampling: dict[str, Any], path: Path, output: Path | None) -> None:
    prompts = read_prompts(path)
    if output is not None and output.exists() and output.samefile(path):
        raise TercelError("--output would overwrite --input")
    if unused := sorted({key for prompt in prompts for key in prompt.fields} & _REQUEST_KEYS):
        logger.warning("%s has keys that are copied to the answers, but not applied: %s", path, ", ".join(unused))
    with contextlib.closing(_Session(config, sampling)) as session:
        requests = []
        for index, prompt in enumerate(prompts):
            try:
                requests.append(session.request(str(index), prompt))
            except RequestError as error:
                raise TercelError(f"{path}, line {prompt.line}: {error}") from None
        started = time.perf_counter()
        with _open_output(output) as file:
            for index, answer in enumerate(_answers_in_order(session.engine, requests)):
                record = {
                    "format_version": FORMAT_VERSION,
                    "index": index,
                    **answer,
                    "category": prompts[index].category,
                    "fields": prompts[index].fields,
                }
                print(json.dumps(record), file=file or sys.stdout, flush=True)
        tokens = session.engine.tracker.load.generated_tokens
        seconds = time.perf_counter() - started
        speed = f"{tokens} tokens in {seconds:.1f} s; {tokens / seconds:.1f} tokens/s"
        print(f"{len(prompts)} prompts, {speed}; {session.acceptance()}", file=sys.stderr)


def _answers_in_order(engine: EngineThread, requests: list[Request]) -> Iterator[dict[str, Any]]:
    """Each answer as soon as it and all before it are finished, so that an interrupted run keeps them."""
    answers: list[dict[str, Any]] = [
        {"text": "", "finish_reason": None, "prompt_tokens": len(request.prompt), "completion_tokens": 0}
        for request in requests
    ]
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    written = 0
    # On a terminal, printed answers must pass through the bar, or it would draw over them.
    with Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("Generating", total=len(requests))
        for delta in engine.deltas(requests):
            answer = answers[int(delta.rid)]
            answer["text"] += delta.text
            answer["completion_tokens"] += len(delta.token_ids)
            if delta.finish is not None:
                answer["finish_reason"] = delta.finish.reason
                bar.advance(task)
            while written < len(answers) and answers[written]["finish_reason"]:
                yield answers[written]
                written += 1


def _open_output(path: Path | None) -> contextlib.AbstractContextManager[TextIO | None]:
    try:
        return contextlib.nullcontext() if path is None else path.open("w", encoding="utf-8")
    except OSError as error:
        raise TercelError(f"cannot write {path}: {error.strerror}") from None
