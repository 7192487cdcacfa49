import json
import socket
import subprocess
import sys
from itertools import pairwise

import pytest
from typer.testing import CliRunner

from tercel.bench.client import Endpoint, Query
from tercel.bench.load import run_load
from tercel.cli.app import app
from tercel.core.errors import TercelError
from tests.support.server import serve

KEY = "bench-key"
AUTHORISED = {"Authorization": f"Bearer {KEY}"}
LOOP = "red green blue black white " * 8


@pytest.fixture(scope="module")
def server():
    with serve("--threads", 1, "--api-key", KEY, "--context-length", 256) as server:
        yield server


def bench(*arguments):
    command = [sys.executable, "-m", "tercel", "bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_reports_each_category_of_each_server(server, tmp_path):
    records = [
        {"category": "chat", "turns": ["Tell me a long story."]},
        {"category": "loop", "prompt": LOOP},
        {"category": "too long", "prompt": LOOP * 10},
    ]
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("\n".join(map(json.dumps, records)))
    urls = [server.url, server.url + "/v1/"]
    path = tmp_path / "report.json"
    done = bench(*urls, "--prompts", prompts, "--max-tokens", 20, "--api-key", KEY, "--report", path)

    assert done.returncode == 1, done.stderr
    assert "1 failed: HTTP 400" in done.stdout
    report = json.loads(path.read_text())
    assert (report["format_version"], [entry["url"] for entry in report["servers"]]) == (1, urls)
    assert KEY not in path.read_text()
    for entry in report["servers"]:
        counts = {name: (row["output_tokens"], len(row["errors"])) for name, row in entry["categories"].items()}
        assert counts == {"chat": (20, 0), "loop": (20, 0), "too long": (0, 1)}
        assert entry["all"]["decode_speed"] > 0


def test_endpoints_take_turns_and_keep_the_concurrency(server):
    query = Query("loop", {"prompt": LOOP, "max_tokens": 6, "temperature": 0})
    timings = run_load([Endpoint("a", server.url), Endpoint("b", server.url)], [query] * 10, concurrency=2, api_key=KEY)
    events = sorted((timing.started, timing.ended, name) for name, own in timings.items() for timing in own)
    assert "".join(name for *_, name in events) == "a" * 8 + "b" * 10 + "aa"
    assert all(before[1] <= after[0] for before, after in pairwise(events) if before[2] != after[2])
    assert max(sum(start <= moment < end for start, end, _ in events) for moment, *_ in events) == 2
    assert {timing.text for own in timings.values() for timing in own} == {
        server.http.post("/v1/completions", json=query.body, headers=AUTHORISED).json()["choices"][0]["text"]
    }


def test_errors_name_the_cause(server, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("Hello")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        for arguments, cause in [
            ([server.url, "--prompts", prompts], "HTTP 401"),
            ([f"http://127.0.0.1:{silent.getsockname()[1]}", "--prompts", prompts], "cannot reach"),
            ([server.url, "--prompts", tmp_path / "none"], "No such file"),
            (["--machine", "--concurrency", 2], "--concurrency cannot be used with --machine"),
            ([server.url, "--threads", 2], "--threads cannot be used without --machine"),
        ]:
            with pytest.raises(TercelError, match=f"^.*{cause}.*$"):  # on one line
                CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


def test_machine_gives_a_curve_for_each_format(tmp_path, monkeypatch):
    monkeypatch.setattr("tercel.bench.machine._SHAPE", (512, 512))
    monkeypatch.setattr("tercel.bench.machine._SWEEP_BYTES", 1 << 20)
    done = CliRunner().invoke(app, ["bench", "--machine", "--report", str(tmp_path / "machine.json")])
    assert "nearly free rows" in done.stdout, done.stderr
    curves = json.loads((tmp_path / "machine.json").read_text())["machine"]["seconds"]
    assert list(curves) == ["bf16", "int8", "int4"]
    assert all(min(curve.values()) > 0 for curve in curves.values())
