"""The folder: its size limit, its privacy, and processes that share it or are killed."""

import os
import random
import stat
import subprocess
import sys
import time

import numpy as np
import pytest

from tercel.cache.disk.folder import CacheFolder, DamagedFile
from tercel.cache.disk.privacy import check_folder, locate_folder
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.engine.build import build_engine
from tests.prompt_cache.lives import FILE_BYTES, PROMPT, ask, fake_life, files, serve_once, served_from_disk
from tests.support.server import wait_for

VALUES = 100_000
SIZE = 49 * 4096  # of a file with that many values
WRITER = f"""
import itertools, os, sys, time
from pathlib import Path
import numpy as np
from tercel.cache.disk.folder import CacheFolder
folder = CacheFolder(Path(sys.argv[1]), {20 * SIZE})
for number in itertools.count():
    folder.write(f"{{os.getpid()}}-{{number % 60}}", np.full({VALUES}, number % 60, np.uint16), time.time_ns())
    if number == 30:
        print(flush=True)
"""


def limit(pages):
    return {"prompt_cache_gb": pages * FILE_BYTES / 1e9}


def test_a_prompt_that_exceeds_the_limit_keeps_its_start(tmp_path):
    assert [serve_once(tmp_path, ask(), **limit(6)) for _ in range(3)] == [0, 24, 24]
    assert len(files(tmp_path)) == 6


def test_the_text_that_was_used_longest_ago_goes_first_and_from_its_end(tmp_path):
    with fake_life(tmp_path, **limit(24)) as loop:
        for salt in "abac":  # the second "a" is a hit in memory
            served_from_disk(loop, ask(salt=salt))
    assert [serve_once(tmp_path, ask(salt=salt)) for salt in "abc"] == [40, 16, 40]


def test_a_lower_limit_applies_at_start(tmp_path):
    serve_once(tmp_path, ask())
    with fake_life(tmp_path, **limit(3)):
        pass
    assert serve_once(tmp_path, ask()) == 12


def test_files_from_before_the_clock_was_set_back_do_not_block_new_ones(tmp_path):
    serve_once(tmp_path, ask(salt="old"))
    for file in files(tmp_path):
        os.utime(file, (time.time() + 1e6,) * 2)
    assert [serve_once(tmp_path, ask(), **limit(10)) for _ in range(2)] == [0, 40]


def test_an_engine_finds_what_another_has_just_written(tmp_path):
    with fake_life(tmp_path) as first, fake_life(tmp_path) as second:
        served_from_disk(first, ask())
        wait_for(lambda: not first.load().pending_disk_writes, "the writes")
        assert served_from_disk(second, ask()) == 40


def test_processes_share_one_limit_and_leave_only_whole_files_when_killed(tmp_path):
    path = locate_folder(tmp_path)
    command = [sys.executable, "-c", WRITER, path]
    rng = random.Random(0)
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    try:
        assert [process.stdout.readline() for process in writers] == [b"\n"] * 3
        for process in writers:
            time.sleep(rng.random() / 20)
            assert process.poll() is None
            process.kill()
    finally:
        for process in writers:
            process.kill()
            process.communicate()
    assert sum(file.stat().st_size for file in path.iterdir()) <= 20 * SIZE
    folder = CacheFolder(path, 20 * SIZE)
    data = np.empty(VALUES, np.uint16)
    assert len(files(tmp_path)) >= 15
    for file in files(tmp_path):
        folder.read(file.stem, data)
        assert set(data) == {int(file.stem.partition("-")[2])}
    folder.tidy()
    assert folder.used == len(files(tmp_path)) * SIZE
    assert not (path / "unfinished").exists()


@pytest.mark.parametrize("ledger", [b"", b"\xff" * 8, bytes(8)], ids=["empty", "too high", "too low"])
def test_a_wrong_ledger_is_corrected(tmp_path, ledger):
    serve_once(tmp_path, ask(salt="old"))
    (locate_folder(tmp_path) / "ledger").write_bytes(ledger)
    assert [serve_once(tmp_path, ask(), **limit(12)) for _ in range(2)] == [0, 40]
    assert len(files(tmp_path)) == 12


def test_files_are_private_whatever_the_umask_and_hold_no_salt_or_tokens(tmp_path):
    umask = os.umask(0)
    try:
        serve_once(tmp_path / "new", ask(salt="tenant"))
    finally:
        os.umask(umask)
    paths = list(tmp_path.rglob("*"))
    assert len(paths) == 13
    assert all(stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600) for path in paths)
    assert not any(b"tenant" in file.name.encode() + file.read_bytes() for file in files(tmp_path / "new"))


def test_a_folder_that_others_can_read_keeps_its_mode_and_its_other_files(tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / "notes.kv").write_text("mine")
    with fake_life(tmp_path, **limit(1)) as loop:
        served_from_disk(loop, ask(PROMPT))
        assert loop.flush_cache()
    assert (tmp_path / "notes.kv").read_text() == "mine"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path, locate_folder(tmp_path))] == [0o755, 0o700]


@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o770])
@pytest.mark.parametrize("inner", [False, True])
def test_a_folder_that_others_can_write_is_refused_before_loading(tmp_path, mode, inner):
    check_folder(str(tmp_path))
    (locate_folder(tmp_path) if inner else tmp_path).chmod(mode)
    with pytest.raises(LoadError, match="--prompt-cache-dir: other users can write"):
        build_engine(EngineConfig("no such model", prompt_cache_dir=tmp_path))


def test_the_folder_and_the_files_of_another_user_are_refused(tmp_path, monkeypatch):
    folder = CacheFolder(locate_folder(tmp_path), SIZE)
    data = np.zeros(VALUES, np.uint16)
    assert folder.write("page", data, 1)
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    with pytest.raises(LoadError, match="belongs to another user"):
        check_folder(str(tmp_path))
    with pytest.raises(DamagedFile):
        folder.read("page", data)


def test_a_path_that_is_no_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for path, problem in (("file", "is not a folder"), ("file/inside", "Not a directory"), ("a\0b", "null")):
        with pytest.raises(LoadError, match=f"--prompt-cache-dir: .*{problem}"):
            check_folder(f"{tmp_path}/{path}")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"disable_radix_cache": True}, "--prompt-cache-dir excludes --disable-radix-cache"),
        ({"tp_size": 2}, "--prompt-cache-dir takes one rank"),
        ({"attn_dp_size": 2}, "--prompt-cache-dir takes one rank"),
        ({"prompt_cache_dir": ""}, "--prompt-cache-dir must name a folder"),
        ({"prompt_cache_dir": None, "prompt_cache_gb": 1}, "--prompt-cache-gb needs --prompt-cache-dir"),
        ({"prompt_cache_gb": 0}, "--prompt-cache-gb must be at least"),
        ({"prompt_cache_gb": float("nan")}, "--prompt-cache-gb must be at least"),
    ],
)
def test_bad_flags_are_named(flags, named):
    with pytest.raises(LoadError, match=named):
        EngineConfig("model", **{"prompt_cache_dir": "folder"} | flags)


def test_a_gpu_is_refused():
    from tercel.runner.graph.support import check_support

    with pytest.raises(LoadError, match="does not support --prompt-cache-dir"):
        check_support(EngineConfig("model", device="cuda", prompt_cache_dir="folder"), progress=False)
