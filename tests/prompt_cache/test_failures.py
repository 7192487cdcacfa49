"""Disks that are full, slow or silent, and files that are damaged or gone."""

import errno
import os
import shutil
import threading
from types import SimpleNamespace

import pytest

from tercel.cache.disk import folder, reader, writer
from tercel.cache.disk.folder import CacheFolder
from tercel.cache.page_bytes import Pages
from tests.prompt_cache.lives import (
    FILE_BYTES,
    PROMPT,
    ask,
    fake_life,
    files,
    serve_once,
    served_from_disk,
    wait_for_writes,
)
from tests.support.fake import RECURRENT
from tests.support.running import step
from tests.support.server import wait_for

OTHER = [11 - token for token in PROMPT]
DAMAGE = {
    "empty": lambda content, other: b"",
    "cut in the header": lambda content, other: content[:20],
    "cut in the page": lambda content, other: content[:-1],
    "one bit": lambda content, other: content[:-1] + bytes([content[-1] ^ 1]),
    "zeros": lambda content, other: bytes(len(content)),
    "another version": lambda content, other: content[:8] + b"\2" + content[9:],
    "another page": lambda content, other: other,
}


@pytest.fixture
def hang(monkeypatch):
    """Makes a method of the folder wait, if its file's name is chosen, until the returned event is set."""
    release = threading.Event()

    def patch(method, chosen=lambda name: True):
        original = getattr(CacheFolder, method)

        def hanging(self, name, *arguments):
            if chosen(name):
                assert release.wait(60)
            return original(self, name, *arguments)

        monkeypatch.setattr(CacheFolder, method, hanging)
        return release

    yield patch
    release.set()


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damaged_files_give_a_shorter_hit_and_are_all_replaced(tmp_path, caplog, damage):
    serve_once(tmp_path, ask())
    pages = files(tmp_path)
    for file in pages[3:]:
        file.write_bytes(damage(file.read_bytes(), pages[0].read_bytes()))
    assert serve_once(tmp_path, ask()) == 12
    assert "was damaged" in caplog.text
    assert serve_once(tmp_path, ask()) == 40


def test_without_its_snapshot_a_text_resumes_from_an_earlier_one(tmp_path):
    hybrid = {"windows": (RECURRENT, None)}
    serve_once(tmp_path, ask(), **hybrid)
    [file for file in files(tmp_path) if file.stem.endswith("-0")][-1].unlink()
    assert serve_once(tmp_path, ask(), **hybrid) == 24


def test_the_user_may_delete_the_folder_under_an_engine(tmp_path):
    with fake_life(tmp_path / "cache") as loop:
        served_from_disk(loop, ask())
        wait_for_writes(loop)
        shutil.rmtree(tmp_path / "cache")
        assert served_from_disk(loop, ask()) == 0
    assert serve_once(tmp_path / "cache", ask()) == 40


def test_a_full_disk_is_one_warning_and_leaves_no_part_of_a_file(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with fake_life(tmp_path) as loop:
        with monkeypatch.context() as patch:
            patch.setattr(folder, "_header", full)  # called once the file is open
            served_from_disk(loop, ask())
            wait_for_writes(loop)
        assert [file.name for file in tmp_path.glob("*/*")] == ["ledger"]
        assert loop.load().dropped_disk_writes >= 10
        assert loop.load().disk_bytes == 0
        assert caplog.text.count("No space left on device") == 1
        served_from_disk(loop, ask())
    assert serve_once(tmp_path, ask()) == 40


def test_older_texts_make_room_on_a_disk_that_is_nearly_full(tmp_path, monkeypatch, caplog):
    def usage(_):
        return SimpleNamespace(total=10**12, free=10**9 + (14 - len(files(tmp_path))) * FILE_BYTES)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    for prompt in (PROMPT, OTHER):
        serve_once(tmp_path, ask(prompt))
    assert len(files(tmp_path)) == 14
    assert serve_once(tmp_path, ask(OTHER * 2)) == 40
    assert "nearly full" in caplog.text


@pytest.mark.parametrize(("copies", "kept"), [(100, 40), (3, 0)])
def test_a_silent_disk_stops_no_request_and_takes_bounded_memory(tmp_path, hang, monkeypatch, copies, kept):
    monkeypatch.setattr(writer, "_MOST_COPIED_BYTES", copies * 64)
    release = hang("write")
    with fake_life(tmp_path, tokens=48) as loop:
        for prompt in (PROMPT, OTHER, PROMPT[::-1]):
            served_from_disk(loop, ask(prompt))
        assert loop.load().pending_disk_writes <= 12 + copies
        assert bool(loop.load().dropped_disk_writes) == (not kept)
        release.set()
    assert serve_once(tmp_path, ask()) in ({kept} if kept else {0, 4})  # the first page may have been on its way


@pytest.mark.parametrize(("copies", "kept"), [(100, 40), (0, 0)])
def test_a_page_that_is_reused_while_the_writer_copies_it_is_not_saved_wrong(tmp_path, monkeypatch, copies, kept):
    copying = threading.Event()
    reused = threading.Event()
    export_page = Pages.export_page

    def late(self, group, number):
        if threading.current_thread() is not threading.main_thread():
            copying.set()
            assert reused.wait(60)
        return export_page(self, group, number)

    monkeypatch.setattr(Pages, "export_page", late)
    monkeypatch.setattr(writer, "_MOST_COPIED_BYTES", copies * 64)
    with fake_life(tmp_path, tokens=44) as loop:
        served_from_disk(loop, ask())
        assert copying.wait(60)
        served_from_disk(loop, ask(OTHER))
        reused.set()
    assert serve_once(tmp_path, ask()) == kept


def test_the_end_of_a_text_that_waits_for_the_disk_never_evicts_its_start(tmp_path, hang, monkeypatch):
    deleted = []
    delete = CacheFolder._delete
    monkeypatch.setattr(CacheFolder, "_delete", lambda *arguments: deleted.append(delete(*arguments)))
    release = hang("write", lambda _: len(files(tmp_path)) == 3)
    with fake_life(tmp_path, prompt_cache_gb=6 * FILE_BYTES / 1e9) as loop:
        loop.add(ask(max_new_tokens=2))
        answers = {}
        while not answers:
            step(loop, answers)
        wait_for(lambda: loop.load().pending_disk_writes == 7, "three writes")
        step(loop, answers)
        assert answers["r"].finish
        release.set()
    assert not deleted
    assert serve_once(tmp_path, ask()) == 24


def test_other_requests_run_and_read_while_one_waits_and_an_abort_frees_its_pages(tmp_path, hang):
    serve_once(tmp_path, ask())
    slow = files(tmp_path)[2].stem
    serve_once(tmp_path, ask(OTHER))
    release = hang("read", lambda name: name == slow)
    with fake_life(tmp_path) as loop:
        loop.add(ask(rid="slow"))
        loop.add(ask(OTHER, "other", max_new_tokens=20))
        answers = {}
        while "other" not in answers or not answers["other"].finish:
            step(loop, answers)
        assert answers.keys() == {"other"}
        assert answers["other"].last.disk_tokens == 40
        assert not loop.flush_cache()
        loop.abort("slow")
        step(loop, answers)
        assert loop.load().held_tokens == 0
        served_from_disk(loop, ask(PROMPT[::-1]))  # takes over those pages
        release.set()
        assert served_from_disk(loop, ask()) >= 32
        assert served_from_disk(loop, ask(PROMPT[::-1])) == 0


@pytest.mark.parametrize("method", ["has", "read"])
def test_prompts_are_computed_while_the_disk_does_not_answer(tmp_path, hang, monkeypatch, caplog, method):
    for salt in "abc":
        serve_once(tmp_path, ask(salt=salt))

    def run_out_of_patience(_):
        monkeypatch.setattr(reader, "_SILENT_SECONDS", 0)
        return True

    release = hang(method, run_out_of_patience)
    with fake_life(tmp_path) as loop:
        assert [served_from_disk(loop, ask(salt=salt)) for salt in "ab"] == [0, 0]
        assert caplog.text.count("does not answer") == 1
        release.set()
        wait_for(lambda: not loop.prompt_cache._reader.stalled, "the disk")
        monkeypatch.undo()
        assert served_from_disk(loop, ask(salt="c")) == 40


def test_the_thread_of_the_engine_never_calls_the_disk(tmp_path, monkeypatch):
    callers = set()
    file_of = CacheFolder._file

    def watched(self, name):
        callers.add(threading.current_thread())
        return file_of(self, name)

    monkeypatch.setattr(CacheFolder, "_file", watched)
    with fake_life(tmp_path, tokens=48) as loop:
        for prompt in (PROMPT, OTHER, PROMPT):
            wait_for_writes(loop)
            from_disk = served_from_disk(loop, ask(prompt))
        assert from_disk
        assert loop.flush_cache()
    assert callers
    assert threading.current_thread() not in callers
