"""The scripts in benchmarks/ use private names, and few of them run in the suite."""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "benchmarks"


def test_every_script_imports():
    """One process imports them all, apart from the suite's, since a script may change `sys.path` or the environment."""
    names = sorted(script.stem for script in FOLDER.glob("*.py"))
    assert "ranks" in names
    code = f"import sys; sys.path[:0] = {[str(FOLDER), str(FOLDER.parent)]}; import {', '.join(names)}"
    subprocess.run([sys.executable, "-c", code], check=True)
