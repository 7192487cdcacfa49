"""Pin a release: write what it offers and what it stores into `pinned/COMMIT`.

Run it from this repository's root, with the Python of an environment in which that release is installed:

    RELEASE/.venv/bin/python -m tests.release.record COMMIT
"""

import json
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

from tercel.backends.cpu import CpuBackend
from tests.release import stored
from tests.release.command_surface import observe_commands, observe_package
from tests.release.facts import PINNED
from tests.release.http_surface import observe_http

_HELD_OUT = range(1, 96, 6)  # the numbers of the conversations that a run only measures with


def record_surface(out, scratch):
    model = scratch / "model"
    empty = scratch / "empty"
    empty.mkdir()
    files = {"commands": observe_commands(empty)}
    files["package"] = observe_package(model, empty, files["commands"]["tercel serve"])
    files |= observe_http(model)
    for name, facts in files.items():
        subjects = {subject: sorted(lines) for subject, lines in facts.items()}
        (out / f"{name}.json").write_text(json.dumps(subjects, indent=1) + "\n")


def record_head_and_run(out, scratch):
    """The head is what the unfinished run becomes. The run keeps only a few short conversations."""
    run = scratch / "head" / "unfinished"
    stored.train_until(scratch, r"0:2[5-9] of .* steps", minutes=0.5)
    kept = shutil.copytree(run, out / "unfinished", ignore=shutil.ignore_patterns("[0-9]*"))
    short = [file for file in run.glob("[0-9]*") if 4000 < file.stat().st_size < 12000]
    held_out = min((run / f"{number}.safetensors" for number in _HELD_OUT), key=lambda file: file.stat().st_size)
    for file in (held_out, *sorted(short)[:2]):
        shutil.copy(file, kept)
    stored.finish_training(scratch, "--draft-vocab-size", 240)
    shutil.copytree(scratch / "head", out / "head")
    lines = ",\n".join(map(json.dumps, stored.drafts(scratch / "model", out / "head")))
    (out / "drafts.json").write_text(f"[\n{lines}\n]\n")


def record_packed_cache(out, scratch):
    model = stored.write_wide_model(scratch / "wide")
    cache = scratch / "cache"
    with zipfile.ZipFile(out / "packed.zip", "w", zipfile.ZIP_LZMA) as archive:
        archive.writestr("layout", CpuBackend.packed_layout)
        for quantization in stored.QUANTIZATIONS:
            stored.quantised_logprobs(model, cache, quantization=quantization)
            for file in cache.glob(f"tercel/packed/*-{quantization}/*"):
                archive.writestr(f"{quantization}/{file.name}", file.read_bytes())
    # The tests rely on `unpack_cache` to give the very files that the release would have written.
    files = stored.unpack_cache(out / "packed.zip", model, scratch / "unpacked")
    assert files
    for file in files:
        assert file.read_bytes() == (cache / file.relative_to(scratch / "unpacked")).read_bytes()


def main(commit):
    out = PINNED / commit
    out.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as folder:
        scratch = stored.prepare(Path(folder))
        record_surface(out, scratch)
        record_head_and_run(out, scratch)
        record_packed_cache(out, scratch)
        shutil.copy(stored.write_answers(scratch), out)
        shutil.copy(stored.write_bench_report(scratch), out)


if __name__ == "__main__":
    main(*sys.argv[1:])
