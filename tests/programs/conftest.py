import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.server import serve

# These programs pin other versions than ours, so scripts/test gives them an environment of their own.
PROGRAMS = Path(__file__).parents[2] / ".venv-programs/bin"
OFFLINE = dict.fromkeys(
    ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "OPENAI_AGENTS_DISABLE_TRACING"), "1"
)


@pytest.fixture(scope="package")
def server():
    with serve("--threads", 1) as server:
        yield server


@pytest.fixture
def model_folder(server):
    from tercel.loader.hub import find_model

    return find_model(server.http.get("/model_info").json()["model_path"], None, None, progress=False)


@pytest.fixture
def run_program(tmp_path):
    def run(name, *arguments, env=None):
        """Return what the program printed. `env` adds to its environment."""
        program = shutil.which(name, path=PROGRAMS)
        if program is None:
            pytest.skip(f"needs {name} in {PROGRAMS.parent.name}, from the dependency group `programs`")
        env = {key: value for key, value in os.environ.items() if key != "OPENAI_API_KEY"} | (env or {})
        env |= OFFLINE | {"HF_DATASETS_CACHE": str(tmp_path / "datasets"), "NO_PROXY": "127.0.0.1"}
        command = [program, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    return run
