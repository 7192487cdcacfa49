"""`tercel generate` on real weights."""

import json
import re

import pytest
from typer.testing import CliRunner

from tercel.cli.app import app
from tercel.core.errors import TercelError
from tercel.protocol.model import ServedModel
from tercel.text.user_file import read_user_text
from tests.support.server import SMALL_MODEL

QUESTION = "What is the capital of France?"


def generate(*arguments):
    line = ["generate", SMALL_MODEL, "--temperature", "0", "--no-speculative-adaptive", *map(str, arguments)]
    return CliRunner().invoke(app, line, catch_exceptions=False)


def test_one_prompt_streams_and_ends_with_speed_and_acceptance():
    run = generate("one two three " * 5 + "one", "--raw", "--max-tokens", 8)
    assert run.stdout == " two three one two three one two three\n"
    assert re.search(r"8 tokens, .* tokens/s; [1-9]\d* of \d+ drafts accepted", run.stderr)


def test_a_file_is_answered_in_order(tmp_path, caplog):
    records = [
        {"messages": [{"role": "user", "content": QUESTION}], "id": 7},
        {"prompt": "1, 2, 3,", "max_tokens": 1},
        {"turns": [QUESTION]},
    ]
    (tmp_path / "in.jsonl").write_text("\r\n".join(map(json.dumps, records)), encoding="utf-8-sig")
    run = generate("--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl", "--max-tokens", 12)
    first, second, third = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert first["text"] == third["text"] == "The capital of France is Paris."
    assert (first["fields"], first["finish_reason"], second["finish_reason"]) == ({"id": 7}, "stop", "length")
    assert second["text"].startswith(" 4, 5")
    assert (run.stdout, "3/3" in run.stderr) == ("", True)
    assert caplog.text.count("not applied: max_tokens. --record-settings applies them") == 2  # before and after


@pytest.mark.parametrize(
    ("arguments", "ignored"),
    [
        (["Hi", "--raw", "--chat-template", "own.jinja"], ["--chat-template", "--reasoning-parser"]),
        (["--input", "-"], ["--reasoning-parser"]),
        (["--input", "-", "--record-settings"], []),
    ],
)
def test_a_flag_that_would_do_nothing_gets_a_warning(tmp_path, caplog, arguments, ignored):
    line = ["generate", str(tmp_path), "--reasoning-parser", "qwen3", *arguments]
    with pytest.raises(TercelError, match=r"config\.json"):
        CliRunner().invoke(app, line, "Hi", catch_exceptions=False)
    assert [message.partition(" is ignored")[0] for message in caplog.messages] == ignored


def test_a_bad_record_is_named_before_anything_is_written(tmp_path):
    (tmp_path / "in.txt").write_text("Hi\n" + "word " * 100)
    with pytest.raises(TercelError, match=r"line 2: .*context length"):
        generate("--input", tmp_path / "in.txt", "--output", tmp_path / "out.jsonl", "--context-length", 64)
    assert not (tmp_path / "out.jsonl").exists()
    with pytest.raises(TercelError, match="overwrite"):
        generate("--input", tmp_path / "in.txt", "--output", tmp_path / "in.txt")


@pytest.mark.parametrize("flags", [["--raw"], ["--system", "Be brief."]], ids=["raw", "chat"])
def test_a_prompt_on_standard_input_equals_an_argument(byte_model, monkeypatch, flags):
    prompts = []
    prepare = ServedModel.prepare

    def watch(model, request):
        generation = prepare(model, request)
        prompts.append(model.tokenizer.decode(generation.requests[0].prompt, skip_special_tokens=False))
        return generation

    monkeypatch.setattr(ServedModel, "prepare", watch)
    line = ["generate", str(byte_model), "--max-tokens", "1", "--no-speculative-adaptive", *flags]
    for arguments, piped in ((["Hé\nyou"], "unread"), ([], "\ufeffHé\r\nyou\r\n"), (["-"], "Hé\nyou")):
        assert CliRunner().invoke(app, line + arguments, piped, catch_exceptions=False).exit_code == 0
    assert prompts == ["Hé\nyou" if "--raw" in flags else "s:Be brief.<|end|>u:Hé\nyou<|end|>a:"] * 3


@pytest.mark.parametrize(
    ("arguments", "piped", "cause"),
    [
        ([], b" \n", "standard input is empty"),
        ([], "Hé".encode("cp1252"), "standard input is not UTF-8"),
        (["Hi", "--raw", "--system", "Be brief."], b"", "--system needs the chat template"),
        (["Hi", "--record-settings"], b"", "--record-settings needs --input"),
        (["Hi", "--input", "-"], b"Hi", "either a prompt or --input"),
    ],
)
def test_a_bad_prompt_is_named_before_the_model_loads(tmp_path, arguments, piped, cause):
    with pytest.raises(TercelError, match=cause):
        CliRunner().invoke(app, ["generate", str(tmp_path), *arguments], piped, catch_exceptions=False)


def test_a_closed_standard_input_is_named(monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    with pytest.raises(TercelError, match="standard input is closed"):
        read_user_text("-")
