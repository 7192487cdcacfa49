"""A release's own code, taken from the repository's history. It has no native kernels, so it needs `--device torch`."""

import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

_ROOT = Path(__file__).parents[2]


def install(commit, folder):
    """Return a Python that imports Tercel from this commit, and all else from the running environment."""
    archive = folder / "source.zip"
    try:
        subprocess.run(["git", "-C", _ROOT, "cat-file", "-e", commit], check=True, capture_output=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"the release {commit} is not in this checkout's git history")
    subprocess.run(["git", "-C", _ROOT, "archive", "--output", archive, commit, "src"], check=True)
    with zipfile.ZipFile(archive) as source:
        source.extractall(folder)

    # PYTHONPATH would lose to the import hook of an editable install. A folder that is listed in a .pth file does not
    # have its own .pth files run, so a new environment gets our packages without that hook.
    environment = folder / "venv"
    venv.create(environment, symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": environment})
    paths = [str(folder / "src"), *(path for path in sys.path if path.endswith("-packages"))]
    Path(packages, "release.pth").write_text("\n".join(paths))
    python = str(environment / "bin" / "python")
    imported = subprocess.check_output([python, "-c", "import tercel.cli; print(tercel.cli.__file__)"], text=True)
    assert Path(imported.strip()).is_relative_to(folder), f"the release's Python imports {imported}"
    return python
