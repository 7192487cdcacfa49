"""Answers one prompt. The answer goes to standard output, and everything else to standard error."""

import sys

from tercel.cli.answer_flags import AnswerFlags
from tercel.cli.session import open_session
from tercel.cli.terminal import Stopwatch, harmless
from tercel.core.config import EngineConfig
from tercel.protocol.batch import Defaults, VerbatimCall
from tercel.protocol.chat_config import ChatConfig
from tercel.text.prompt_file import PromptRecord


def answer_prompt(
    config: EngineConfig, chat: ChatConfig, answers: AnswerFlags, max_tokens: int, text: str, raw: bool
) -> None:
    record = (
        PromptRecord(prompt=text) if raw else PromptRecord(answers.with_system([{"role": "user", "content": text}]))
    )
    on_terminal = sys.stdout.isatty()  # a pipe gets the model's text as it is
    with open_session(config, chat) as session:
        call = VerbatimCall(session.model, 0, record, Defaults(answers.sampling(), max_tokens))
        stopwatch = Stopwatch()
        for delta in session.engine.deltas(call.requests):
            stopwatch.add(delta)
            print(harmless(delta.text) if on_terminal else delta.text, end="\n" if delta.finish else "", flush=True)
        print(f"\n{stopwatch.summary()}; {session.acceptance()}", file=sys.stderr)
