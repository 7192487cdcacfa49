"""The table and the chart of benchmarks/compare.py, from saved figures. Measuring needs a build of llama.cpp."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

SCRIPT = Path(__file__).parents[2] / "benchmarks/compare.py"
CONDITIONS = dict.fromkeys(("cpu", "threads", "instruction_set", "model", "draft", "tercel", "llama.cpp"), "<any>")
SPEEDS = {"Tercel with the draft": 30, "llama.cpp": 10, "ik_llama.cpp `--spec-type draft`": 20}


def row(other_load, *targets):
    figure = {"unit": "tokens/s", "ours": 30, "other": 20, "against": "llama.cpp"}
    return {
        "conditions": CONDITIONS | {"read_rate": 4e10, "other_load": other_load},
        "figures": [figure | {"work": "work", "target": target, "at_most": at_most} for target, at_most in targets],
        "measurements": {"single": {name: {"decode_speed": speed} for name, speed in SPEEDS.items()}},
    }


def redraw(path, saved):
    path.write_text(json.dumps(saved))
    command = [sys.executable, SCRIPT, "bin", "gguf", "prompts", "--out", path, "--only"]
    return subprocess.run(command, capture_output=True, text=True)


def test_verdicts_and_the_chart(tmp_path):
    rows = {"prefill/int8": row(0.5, (1.4, False)), "single/bf16": row(0, (1.4, False), (1.8, False), (1, True))}
    done = redraw(tmp_path / "results.json", {"format_version": 1, "rows": rows})
    lines = [line for line in done.stdout.splitlines() if line.startswith("| work")]
    assert [line.split("|")[6].strip() for line in lines] == ["met", "**missed**", "**missed**", ""], done.stderr
    assert "unreliable" in lines[3]
    chart = "".join(ElementTree.parse(tmp_path / "results.svg").getroot().itertext())
    assert "1.5x the faster peer" in chart
    assert "ik_llama.cpp with the draft" in chart


def test_another_format_version_is_refused(tmp_path):
    assert "format version 2" in redraw(tmp_path / "results.json", {"format_version": 2, "rows": {}}).stderr
