"""Pin a release: write what it offers and what it stores into `pinned/COMMIT`.

Run it from this repository's root, with the Python of an environment in which that release is installed:

    RELEASE/.venv/bin/python -m tests.release.record COMMIT
"""

import json
import sys
import tempfile
from pathlib import Path

from tests.release.command_surface import observe_commands, observe_package
from tests.release.facts import PINNED
from tests.release.http_surface import observe_http
from tests.release.model import write_model


def record_surface(out, scratch):
    model = write_model(scratch / "model")
    empty = scratch / "empty"
    empty.mkdir()
    files = {"commands": observe_commands(empty)}
    files["package"] = observe_package(model, empty, files["commands"]["tercel serve"])
    files |= observe_http(model)
    for name, facts in files.items():
        subjects = {subject: sorted(lines) for subject, lines in facts.items()}
        (out / f"{name}.json").write_text(json.dumps(subjects, indent=1) + "\n")


def main(commit):
    out = PINNED / commit
    out.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        record_surface(out, Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
