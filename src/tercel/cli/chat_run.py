"""What `tercel chat` does. Answers go to standard output; reasoning and everything else go to standard error."""

import contextlib
import sys
from collections.abc import Iterator

import typer

from tercel.cli.answer_flags import AnswerFlags
from tercel.cli.session import Session, open_session
from tercel.cli.terminal import Stopwatch, harmless
from tercel.core.config import EngineConfig
from tercel.core.errors import ContextLengthExceeded, RequestError
from tercel.protocol.batch import Defaults, read_body
from tercel.protocol.chat_config import ChatConfig
from tercel.protocol.events import Event, Generation
from tercel.protocol.fields import Object
from tercel.protocol.openai.chat import ChatCall
from tercel.text.user_file import STANDARD_INPUT, read_user_text, standard_input

_CLEAR = "/clear"
_ENDINGS = {"stop": "", "length": "Cut off at the length limit. "}


def talk(
    config: EngineConfig, chat: ChatConfig, answers: AnswerFlags, max_tokens: int | None, reasoning_effort: str | None
) -> None:
    """Answer each line of standard input as the next turn of one conversation."""
    interactive = standard_input().isatty()
    lines = _typed_lines() if interactive else read_user_text(STANDARD_INPUT).split("\n")
    with open_session(config, chat) as session:
        conversation = _Conversation(session, answers, max_tokens, reasoning_effort)
        for line in filter(None, map(str.strip, lines)):
            if line == _CLEAR:
                conversation.clear()
                _note("A new conversation.")
                continue
            try:
                conversation.answer(line)
            except (KeyboardInterrupt, RequestError) as error:
                if not interactive:
                    raise
                if isinstance(error, RequestError):
                    advice = f" {_CLEAR} starts anew." if isinstance(error, ContextLengthExceeded) else ""
                    typer.echo(harmless(f"error: {error}{advice}"), err=True)


class _Conversation:
    def __init__(
        self, session: Session, answers: AnswerFlags, max_tokens: int | None, reasoning_effort: str | None
    ) -> None:
        self._session = session
        self._answers = answers
        self._defaults = Defaults(answers.sampling(), max_tokens)
        self._reasoning_effort = reasoning_effort
        self._messages: list[Object] = []

    def clear(self) -> None:
        self._messages = []

    def answer(self, text: str) -> None:
        """Show the answer as it comes. If it is interrupted, the conversation keeps as much as was shown."""
        question = {"role": "user", "content": text}
        messages = self._answers.with_system([*self._messages, question])
        body = {"messages": messages, "reasoning_effort": self._reasoning_effort}
        generation = read_body(ChatCall, self._session.model, body, self._defaults).generation
        display = _Display()
        try:
            with contextlib.closing(self._session.engine.deltas(generation.requests)) as deltas:
                for delta in deltas:
                    display.show(generation.push(delta))
        finally:
            reply = generation.outputs[0].reply
            if reply.content:
                # The reasoning is kept so that, if the template shows it, the next prompt extends the cached text.
                answer = {"role": "assistant", "content": reply.content, "reasoning_content": reply.reasoning or None}
                self._messages += [question, answer]
            display.finish(generation)


class _Display:
    """Writes one answer: its reasoning, dimmed and under a heading, then its text, then its figures."""

    def __init__(self) -> None:
        self._stopwatch = Stopwatch()
        self._thinking = False
        self._answering = False

    def show(self, event: Event) -> None:
        self._stopwatch.add(event.delta)
        if event.reasoning:
            if not self._thinking:
                _note("Thinking:")
            self._thinking = True
            _note(event.reasoning, end="")
        if event.text:
            self._end_reasoning()
            self._answering = True
            print(harmless(event.text), end="", flush=True)

    def finish(self, generation: Generation) -> None:
        self._end_reasoning()
        if self._answering:
            print(flush=True)
        finish = generation.outputs[0].finish
        ending = _ENDINGS.get(finish.reason if finish else "", "Stopped. ")
        usage = generation.usage
        figures = self._stopwatch.summary()
        if usage.completion_tokens:  # the count of cached tokens arrives with the first output token
            figures += f"; {usage.cached_tokens} of {usage.prompt_tokens} prompt tokens cached"
        _note(f"[{ending}{figures}]\n")

    def _end_reasoning(self) -> None:
        if self._thinking:
            _note("\n")
        self._thinking = False


def _typed_lines() -> Iterator[str]:
    """What the user types, until Ctrl-D. Ctrl-C drops the line."""
    import readline  # gives `input` line editing and a history

    readline.parse_and_bind("set enable-bracketed-paste on")  # a pasted text of several lines is one message
    _note(f"Ctrl-C stops an answer, {_CLEAR} starts anew, and Ctrl-D leaves.")
    while True:
        try:
            yield _ask("> ")
        except KeyboardInterrupt:
            _note("")
        except EOFError:
            _note("")
            return


def _ask(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    typer.echo(prompt, nl=False, err=True)  # `input` would write the prompt to standard output, among the answers
    return input()


def _note(text: str, end: str = "\n") -> None:
    typer.secho(harmless(text) + end, nl=False, err=True, dim=True)
