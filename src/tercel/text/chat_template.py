"""Renders chat messages as prompt text with the model's Jinja template, as transformers does."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tercel.core.errors import LoadError, RequestError
from tercel.text.messages import REASONING_KEYS
from tercel.text.tokenizer_config import named_tokens, read_object, read_text, read_tokenizer_config

MAX_RENDERED_CHARACTERS = 2**25  # a template can repeat or indent a small request into gigabytes
_CUT = "TERCEL_CONTINUES_HERE"  # marks the end of a final message that the model should continue


class ChatTemplate:
    """A model's chat templates, or the `override`: a file, the name of one of those templates, or template text."""

    def __init__(self, folder: str | Path, override: str | None = None) -> None:
        config = read_tokenizer_config(Path(folder))
        self._tokens = named_tokens(config)
        self._sources = _model_templates(Path(folder), config)
        if override is not None:
            self._sources = {"default": self._sources.get(override) or _read_override(override)}
            try:
                _compile(self._sources["default"])
            except jinja2.TemplateError as error:
                raise LoadError(f"--chat-template is not a valid template: {error}") from None

    @property
    def source(self) -> str | None:
        """The template's text. If the model has several, this is the one for requests with tools."""
        return self._sources.get("tool_use", self._sources.get("default"))

    @property
    def all_sources(self) -> str:
        return "\n".join(self._sources.values())

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        /,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        """Return the prompt, special tokens included. `continue_final_message` overrides `add_generation_prompt`."""
        name = "tool_use" if tools is not None and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise RequestError("this model has no default chat template; use plain prompts, or give --chat-template")
        if not messages:
            raise RequestError("there are no messages")
        chat = [_for_template(message) for message in messages]
        if continue_final_message:
            if not isinstance(chat[-1].get("content"), str):
                raise RequestError("continue_final_message needs a last message with text")
            chat[-1]["content"] += _CUT + " "
        context = {"documents": None, **self._tokens, **variables, "messages": chat, "tools": tools}
        context["add_generation_prompt"] = add_generation_prompt and not continue_final_message
        text = render_source(self._sources[name], context)
        return _cut_after_final_message(text) if continue_final_message else text


def render_source(source: str, variables: Mapping[str, object]) -> str:
    """Render the template that has this text. Any failure raises `RequestError`."""
    try:
        return _joined(_compile(source).generate(variables))
    except RequestError:
        raise
    except Exception as error:  # a template is a program, and fails on odd messages in any way that Python can
        raise RequestError(f"the chat template refused these messages: {error}") from None


def _joined(pieces: Iterable[str]) -> str:
    kept = []
    length = 0
    for piece in pieces:
        length += len(piece)
        if length > MAX_RENDERED_CHARACTERS:
            raise RequestError(f"the chat renders to more than {MAX_RENDERED_CHARACTERS} characters")
        kept.append(piece)
    return "".join(kept)


def _model_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    files = {path.stem: path for path in (folder / "additional_chat_templates").glob("*.jinja")}
    default = folder / "chat_template.jinja"
    if default.exists():
        files["default"] = default
    if files:
        return {name: read_text(path) for name, path in files.items()}
    path = folder / "tokenizer_config.json"
    processor = folder / "chat_template.json"  # some models with a vision tower have their template only here
    if config.get("chat_template") is None and processor.exists():
        path = processor
        config = read_object(processor)
    match config.get("chat_template"):
        case None:
            return {}
        case str(source):
            return {"default": source}
        case dict(sources):
            return sources
        case list(entries) if all(isinstance(entry, dict) and {"name", "template"} <= set(entry) for entry in entries):
            return {entry["name"]: entry["template"] for entry in entries}
    raise LoadError(f"chat_template in {path} is neither text nor a list of templates")


def _read_override(override: str) -> str:
    if "{{" in override or "{%" in override:
        return override
    if not Path(override).is_file():
        raise LoadError(f"--chat-template {override} is not a file, nor the name of one of the model's templates")
    return read_text(Path(override))


def _for_template(message: Mapping[str, Any]) -> dict[str, Any]:
    """Drop null fields, because templates test for keys, and repeat the reasoning under each key that they read."""
    given = {key: value for key, value in message.items() if value is not None}
    for key in REASONING_KEYS:
        if key in given:
            return {**dict.fromkeys(REASONING_KEYS, given[key]), **given, "reasoning_content": given[key]}
    return given


def _cut_after_final_message(text: str) -> str:
    before, found, after = text.rpartition(_CUT)
    if not found:
        raise RequestError("continue_final_message is set, but the chat template leaves the last message out")
    # A template that trimmed the space after the mark would have trimmed the message too.
    return before if after.startswith(" ") else before.rstrip()


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


@cache
def _compile(source: str) -> jinja2.Template:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(
        value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
    ) -> str:
        """Write plain JSON. Jinja's own filter would escape HTML and sort the keys."""
        encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
        return encoder.encode(value) if indent is None else _joined(encoder.iterencode(value))

    extensions = [_GenerationTag, loopcontrols]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)
