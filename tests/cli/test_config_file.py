"""`--config FILE`."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tercel.cli.app import app
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.server.config import ServerConfig

FILE = """\
# SGLang's names, and vLLM's
model-path: modèl
tensor_parallel_size: 1
max-model-len: 4096
revision: 12e34
download-dir: ~/models
speculative-adaptive: no
enable-prefix-caching: false
trust-remote-code: false
quantization:
kv-events-config: {publisher: zmq, hwm: 5}
port: 8000
api-key: 0123
log-requests: true
allowed-origins:
  - http://localhost:1
  - http://localhost:2
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text, **options: Path("c.yaml").write_text(text, **{"encoding": "utf-8"} | options)


@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}], ids=["plain", "Windows"])
def test_values_are_read_as_if_typed(parse, write, caplog, saved):
    write(FILE, **saved)
    engine, server = parse("--config c.yaml")
    assert engine == EngineConfig(
        "modèl",
        context_length=4096,
        revision="12e34",
        download_dir=str(Path.home() / "models"),
        speculative_adaptive=False,
        disable_radix_cache=True,
        kv_events_config=json.dumps({"publisher": "zmq", "hwm": 5}),
    )
    origins = "http://localhost:1,http://localhost:2"
    assert server == ServerConfig(port=8000, api_key="0123", log_requests=True, allowed_origins=origins)
    assert not caplog.messages


def test_the_command_line_wins_and_then_the_environment(parse, write, monkeypatch):
    write(FILE.replace("8000", "http"))
    monkeypatch.setenv("TERCEL_API_KEY", "secret")
    engine, server = parse("other --port 1 --config=c.yaml -c 64 --speculative-adaptive --log-requests=false")
    assert (engine.model_path, engine.context_length, engine.speculative_adaptive) == ("other", 64, True)
    assert (server.port, server.log_requests, server.api_key) == (1, False, "secret")


def test_a_servers_file_serves_other_commands(write, monkeypatch, caplog):
    write(FILE)
    answered = []
    monkeypatch.setattr("tercel.cli.generate_run.answer_prompt", lambda *arguments: answered.extend(arguments))
    assert CliRunner().invoke(app, ["generate", "--config", "c.yaml", "Why?"], catch_exceptions=False).exit_code == 0
    assert (answered[0].model_path, answered[0].context_length, answered[4]) == ("modèl", 4096, "Why?")
    assert "c.yaml, line 12: --port is ignored" in caplog.text


def test_bad_keys_are_reported_with_their_lines_and_the_command_lines(parse, write):
    write("model: m\nprot: 1\npage-size: 0\nenable-lora: true\nserved-model-name: [a, b]\ntemperature: 0\n")
    with pytest.raises(LoadError, match="6 flags are wrong") as raised:
        parse("--config c.yaml --dtype int3")
    for problem in (
        "c.yaml, line 2: --prot is not a flag of `tercel serve`; did you mean --port?",
        "c.yaml, line 3: --page-size must be at least 1",
        "c.yaml, line 4: --enable-lora is not supported",
        "c.yaml, line 5: --served-model-name takes one value",
        "c.yaml, line 6: --temperature is not a flag",
        "\n  --dtype int3 is not supported",
    ):
        assert problem in str(raised.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port: 1\nport: 2", "line 2: 'port' is given twice"),
        ("port: 1\n\thost: a", "line 2 is not valid YAML"),
        ("port: 1\n---\nport: 2", "line 2 is not valid YAML"),
        ("port: \x1b", "not valid YAML"),
        ("--port 1", "must have a line `flag: value`"),
        ("[a]: 1", "must start with the name of a flag"),
        ("config: c.yaml", "cannot name another"),
        ("host: &a [*a]", "not valid YAML"),
        ("kv-events-config: {a: 2020-01-01}", "cannot be written as JSON"),
        ("kv-events-config: {a: !!python/name:len ''}", "line 1 is not valid YAML"),
        ("port: 1".encode("utf-16-le").decode(), "save it as UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(parse, write, text, cause):
    write(text)
    with pytest.raises(LoadError, match=f"c.yaml.*{cause}"):
        parse("m --config c.yaml")


def test_a_missing_file_is_named(parse, tmp_path):
    with pytest.raises(LoadError, match=r"--config: cannot read .*none\.yaml"):
        parse(f"m --config {tmp_path}/none.yaml")
