"""Reads users' prompt files, for every command that takes one."""

import json
import logging
import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tercel.core.errors import TercelError
from tercel.text.messages import plain_messages
from tercel.text.user_file import display_name, read_user_text

logger = logging.getLogger("tercel")

DEFAULT_CATEGORY = "default"
_PROMPT_KEYS = ("messages", "turns", "prompt", "text")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_NOT_SPACE = re.compile(r"\S")


@dataclass(slots=True)
class PromptRecord:
    """One record of a prompt file. Exactly one of `messages` and `prompt` is set."""

    messages: list[dict[str, Any]] | None = None
    prompt: str | None = None  # raw text, to which no chat template is applied
    category: str = DEFAULT_CATEGORY
    fields: dict[str, Any] = field(default_factory=dict)  # the record's other fields
    line: int = 0  # where the record starts in the file


@dataclass(slots=True)
class BatchLine:
    """One request of an OpenAI batch file."""

    custom_id: str | int
    url: str
    body: dict[str, Any]
    line: int


def read_prompts(path: str | Path) -> list[PromptRecord]:
    """Read a file's prompts. Those of an OpenAI batch file are taken from its bodies."""
    records, lines = read_entries(path)
    try:
        return records + [_from_record(line.body, line.line, f"line {line.line}: body") for line in lines]
    except ValueError as error:
        raise TercelError(f"{display_name(path)}: {error}") from None


def read_entries(path: str | Path) -> tuple[list[PromptRecord], list[BatchLine]]:
    """Read a UTF-8 file of JSON objects (one after another, or in an array), or of plain lines. One list is empty.

    A record has `messages`, `turns` (the first is a user's message), or raw text as `prompt` or `text`, and may have
    a `category`. An object with none of these keys, but a `body`, is a line of an OpenAI batch. A plain line is a
    user's message.
    """
    suffix = Path(path).suffix.lower()
    if suffix in _TABLE_SUFFIXES:  # read as plain lines, a table's header and quotes would pass for prompts
        raise TercelError(f"{path} is a table; save it as JSON lines, or as a .txt file with one prompt on each line")
    text = read_user_text(path)
    try:
        is_json = suffix in _JSON_SUFFIXES or _JSON_START.match(text)
        records, lines = _from_json(text) if is_json else (_from_lines(text), [])
    except (ValueError, RecursionError) as error:
        raise TercelError(f"{display_name(path)}: {error}") from None
    if not is_json and any(map(_JSON_START.match, text.split("\n"))):
        logger.warning("%s has lines of JSON, but is read as plain lines: its first is not JSON", display_name(path))
    if not records and not lines:
        raise TercelError(f"{display_name(path)} has no prompts")
    return records, lines


def _from_lines(text: str) -> list[PromptRecord]:
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return [PromptRecord(messages=[{"role": "user", "content": line}], line=number) for number, line in lines if line]


def _from_json(text: str) -> tuple[list[PromptRecord], list[BatchLine]]:
    records = []
    lines: dict[str | int, BatchLine] = {}
    for value, line, where in _json_values(text):
        if isinstance(value, dict) and "body" in value and not _prompt_keys(value):
            entry = _from_batch_line(value, line, where)
            if (earlier := lines.setdefault(entry.custom_id, entry)) is not entry:
                raise ValueError(f"{where} has the custom_id of line {earlier.line}, {reprlib.repr(entry.custom_id)}")
        else:
            records.append(_from_record(value, line, where))
        if records and lines:
            raise ValueError(f"{where}: one file cannot have both records and the lines of an OpenAI batch")
    return records, list(lines.values())


def _json_values(text: str) -> Iterator[tuple[Any, int, str]]:
    """Yield each top-level value or array item, with its line number and a description of its place for errors."""
    decoder = json.JSONDecoder()
    line = 1
    start = 0
    end = 0
    while following := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, following.start())
        start = following.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno}, column {error.colno} is not valid JSON: {error.msg}") from None
        if isinstance(value, list):
            yield from ((item, line, f"line {line}, item {index}") for index, item in enumerate(value, 1))
        else:
            yield value, line, f"line {line}"


def _from_batch_line(entry: dict[str, Any], line: int, where: str) -> BatchLine:
    match entry:
        case {"custom_id": str() | int() as custom_id, "url": str(url), "body": dict(body)}:
            if str(entry.get("method", "POST")).upper() != "POST":
                raise ValueError(f"{where}: `method` must be POST")
            return BatchLine(custom_id, url, body, line)
    raise ValueError(
        f"{where} must have one of the keys {', '.join(_PROMPT_KEYS)}; or, in an OpenAI batch,"
        " the strings `custom_id` and `url` and the object `body`"
    )


def _prompt_keys(record: dict[str, Any]) -> list[str]:
    # Tables exported as JSON have every column in every record, and null where it does not apply.
    return [key for key in _PROMPT_KEYS if record.get(key) is not None]


def _from_record(record: Any, line: int, where: str) -> PromptRecord:
    keys = _prompt_keys(record) if isinstance(record, dict) else []
    if not keys:
        raise ValueError(f"{where} must be an object with one of the keys {', '.join(_PROMPT_KEYS)}")
    category = record.get("category")
    make_prompt = partial(
        PromptRecord,
        category=DEFAULT_CATEGORY if category in (None, "") else str(category),
        fields={key: value for key, value in record.items() if key not in (keys[0], "category")},
        line=line,
    )
    match keys[0], record[keys[0]]:
        case "messages" | "prompt", [_, *_] as messages if isinstance(messages[0], dict):
            return make_prompt(messages=plain_messages(list(messages), f"{where}: {keys[0]}"))
        case "turns", [str(first), *_]:
            return make_prompt(messages=[{"role": "user", "content": first}])
        case "prompt" | "text", str(prompt) if prompt:
            return make_prompt(prompt=prompt)
    wanted = {"messages": "a list of objects, each with a role", "turns": "a list of strings"}
    raise ValueError(f"{where}: `{keys[0]}` must be {wanted.get(keys[0], 'a string')}, and not empty")
