"""Reads users' prompt files, for every command that takes one."""

import json
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tercel.core.errors import TercelError
from tercel.text.messages import plain_messages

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


def read_prompts(path: str | Path) -> list[PromptRecord]:
    """Read a UTF-8 file of JSON objects (one after another, or in an array), or of plain lines.

    An object has `messages`, `turns` (the first is a user's message), or raw text as `prompt` or `text`, and may have
    a `category`. A plain line is a user's message.
    """
    suffix = Path(path).suffix.lower()
    if suffix in _TABLE_SUFFIXES:  # read as plain lines, a table's header and quotes would pass for prompts
        raise TercelError(f"{path} is a table; save it as JSON lines, or as a .txt file with one prompt on each line")
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TercelError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise TercelError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise TercelError(f"{path} is not UTF-8 text; save it as UTF-8")
    try:
        is_json = suffix in _JSON_SUFFIXES or _JSON_START.match(text)
        prompts = _from_json(text) if is_json else _from_lines(text)
    except (ValueError, RecursionError) as error:
        raise TercelError(f"{path}: {error}") from None
    if not prompts:
        raise TercelError(f"{path} has no prompts")
    return prompts


def _from_lines(text: str) -> list[PromptRecord]:
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return [PromptRecord(messages=[{"role": "user", "content": line}], line=number) for number, line in lines if line]


def _from_json(text: str) -> list[PromptRecord]:
    prompts: list[PromptRecord] = []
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
            prompts += [_from_record(item, line, f"line {line}, item {index}") for index, item in enumerate(value, 1)]
        else:
            prompts.append(_from_record(value, line, f"line {line}"))
    return prompts


def _from_record(record: Any, line: int, where: str) -> PromptRecord:
    # Tables exported as JSON have every column in every record, and null where it does not apply.
    keys = [key for key in _PROMPT_KEYS if record.get(key) is not None] if isinstance(record, dict) else []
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
