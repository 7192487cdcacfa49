"""Flags on the command line, and the page that lists SGLang's."""

import re
import socket
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tercel.cli.app import app
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.protocol.flags import ALIASES, FOREIGN_FLAGS, as_option
from tercel.server.config import ServerConfig

PAGE = (Path(__file__).parents[2] / "docs" / "sglang-compatibility.md").read_text()
OWN_FLAGS = {entry.name for config in (EngineConfig, ServerConfig) for entry in fields(config)}


def tercel(*arguments):
    return subprocess.run([sys.executable, "-m", "tercel", *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture
def parse(monkeypatch):
    """The two configurations that `tercel serve` would launch with."""

    def run(line):
        launched = []
        monkeypatch.setattr("tercel.server.launch.launch", lambda *configs, **_: launched.extend(configs))
        assert CliRunner().invoke(app, ["serve", *line.split()], catch_exceptions=False).exit_code == 0
        return launched

    return run


def listed(heading):
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return set(re.findall(r"`(--[\w-]+)`", " ".join(re.findall(r"^\|(.*?)\|", section, re.MULTILINE))))


def test_the_page_lists_exactly_the_tables():
    assert listed("Refused flags") == {as_option(name) for name, flag in FOREIGN_FLAGS.items() if flag.refused}
    assert listed("Ignored flags") == {as_option(name) for name, flag in FOREIGN_FLAGS.items() if not flag.refused}
    assert listed("Other names") == set(map(as_option, ALIASES))
    assert not OWN_FLAGS & FOREIGN_FLAGS.keys()
    assert set(ALIASES.values()) <= OWN_FLAGS | FOREIGN_FLAGS.keys()


def test_help_lists_every_flag():
    assert set(map(as_option, OWN_FLAGS)) <= set(re.findall(r"--[\w-]+", tercel("serve", "--help").stdout))


def test_an_sglang_command_line_works(parse, caplog):
    engine, server = parse(
        "--model m --tp 1 --dp-size=1 --trust-remote-code --attention-backend fa3 --port 1 --mem-fraction-static 0.5"
        " --speculative-algorithm standalone --speculative-draft-model d --no-speculative-adaptive"
        " --chunked-prefill-size -1 --speculative-accept-threshold-acc 1.0 --disable-radix-cache"
    )
    assert engine == EngineConfig(
        "m",
        mem_fraction_static=0.5,
        speculative_algorithm="STANDALONE",
        speculative_draft_model_path="d",
        speculative_adaptive=False,
        chunked_prefill_size=-1,
        disable_radix_cache=True,
    )
    assert server == ServerConfig(port=1)
    assert [message.split()[0] for message in caplog.messages] == ["--trust-remote-code", "--attention-backend"]


def test_a_switch_does_not_swallow_the_model(parse):
    assert parse("--trust-remote-code m")[0].model_path == "m"


def test_settings_from_the_environment(parse, monkeypatch):
    monkeypatch.setenv("TERCEL_API_KEY", "key")
    monkeypatch.setenv("SGLANG_RETURN_ORIGINAL_LOGPROB", "1")
    engine, server = parse("m")
    assert (engine.return_original_logprob, server.api_key) == (True, "key")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("m --pipeline-parallel-size 2", "--pipeline-parallel-size is not supported"),
        ("m --enable-lora", "--enable-lora is not supported"),
        ("m --lora-paths a b", "--lora-paths is not supported"),
        ("m --port 70000", "--port must be at most"),
        ("m --api-key=", "--api-key is empty"),
        ("m --api-key=k\a", "no header can carry it"),
        ("m --speculative-algorithm dflash", "DFLASH is not supported"),
        ("m --model-path other", "two models"),
        ("--port 1", "no model"),
    ],
)
def test_bad_flags_are_named(parse, line, named):
    with pytest.raises(LoadError, match=named):
        parse(line)


def test_failed_launches_end_with_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = tercel("serve", tmp_path, "--port", taken.getsockname()[1])
    empty = tercel("serve", tmp_path, "--port", 0)
    parser = tercel("serve", tmp_path, "--port", 0, "--tool-call-parser", "pythonic")  # before the model is looked at
    for run, named in ((busy, "cannot listen"), (empty, "config.json"), (parser, "--tool-call-parser pythonic")):
        (line,) = run.stderr.strip().splitlines()
        assert (run.returncode, named in line) == (1, True)


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("tercel.cli.app", {"numpy", "tokenizers", "starlette", "zmq", "httpx", "torch"}),
        (
            "tercel.cli.app, tercel.server.launch, tercel.server.lifecycle",
            {"tercel.engine.loop", "llguidance", "torch"},
        ),
        ("tercel.cli.child, tercel.engine.build", {"starlette", "uvicorn", "typer", "llguidance", "torch"}),
    ],
    ids=["command line", "front end", "engine process"],
)
def test_each_process_imports_only_its_share(modules, absent):
    script = f"import sys, {modules}; print(*sys.modules)"
    assert not absent & set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
