"""What is kept of each kind of cache group, and what a later engine gets back."""

import pytest

from tercel.cache.page_bytes import Pages
from tests.engine.test_schedules import check_draft
from tests.prompt_cache.lives import PROMPT, ask, fake_life, files, serve_once, served_from_disk, wait_for_writes
from tests.support.fake import RECURRENT
from tests.support.running import run, step, watch_drafts

GROUPS = {"full": (None,), "window": (None, 6), "only a window": (6,), "recurrent": (RECURRENT, None)}
each_kind = pytest.mark.parametrize("windows", GROUPS.values(), ids=GROUPS)
OTHER = [11 - token for token in PROMPT]


@each_kind
def test_a_prompt_and_its_reply_are_there_after_a_restart(tmp_path, windows):
    with fake_life(tmp_path, windows=windows) as loop:
        (first,) = run(loop, [ask(max_new_tokens=21)])
    assert first.last.cached_tokens == 0
    assert serve_once(tmp_path, ask(), windows=windows) == 40
    assert serve_once(tmp_path, ask(PROMPT + first.tokens + [3] * 9), windows=windows) == 60


@each_kind
def test_an_evicted_prompt_comes_back(tmp_path, windows):
    with fake_life(tmp_path, windows=windows, tokens=48, max_mamba_cache_size=3) as loop:
        for prompt in (PROMPT, OTHER):
            assert served_from_disk(loop, ask(prompt)) == 0
        wait_for_writes(loop)
        (answer,) = run(loop, [ask()])
        assert answer.last.cached_tokens == 40
        assert answer.last.disk_tokens >= 36


def test_only_what_follows_the_hit_in_memory_is_read(tmp_path):
    serve_once(tmp_path, ask())
    with fake_life(tmp_path) as loop:
        assert served_from_disk(loop, ask(PROMPT[:18])) == 16
        for from_disk in (24, 0):
            (answer,) = run(loop, [ask()])
            assert (answer.last.cached_tokens, answer.last.disk_tokens) == (40, from_disk)
        assert loop.load().prefilled_tokens == 3 * 2


def test_rows_that_give_prompt_logprobs_are_computed(tmp_path):
    serve_once(tmp_path, ask())
    assert serve_once(tmp_path, ask(prompt_start=17)) == 16


@pytest.mark.parametrize("windows", [(None, 6), (RECURRENT, None)], ids=["window", "recurrent"])
def test_a_system_prompt_gets_its_window_or_snapshot_once_a_second_text_leaves_it(tmp_path, windows):
    sessions = [ask(PROMPT[:13] + [question] * 50) for question in (1, 2, 3)]
    assert [serve_once(tmp_path, entry, windows=windows) for entry in sessions] == [0, 0, 12]


def test_windows_inside_a_long_prompt_are_not_all_kept(tmp_path):
    serve_once(tmp_path, ask(PROMPT * 6), windows=(None, 6))
    kept = [len([file for file in files(tmp_path) if file.stem.endswith(f"-{group}")]) for group in (0, 1)]
    assert kept[0] == 63
    assert kept[1] <= 8


@pytest.mark.parametrize(
    ("algorithm", "draft_windows"),
    [("EAGLE", (None,)), ("EAGLE", (6,)), ("STANDALONE", (None, 6)), ("STANDALONE", (RECURRENT, None))],
)
def test_a_draft_does_not_read_the_prompt_again(tmp_path, algorithm, draft_windows):
    rows = []
    for _ in range(2):
        with fake_life(tmp_path, algorithm, draft_windows=draft_windows, speculative_adaptive=False) as loop:
            watch_drafts(loop.drafter, check_draft)
            model = loop.drafter.executor.model
            before = model.rows
            served_from_disk(loop, ask(PROMPT * 3, max_new_tokens=4))
            rows.append(model.rows - before)
    assert rows[0] - rows[1] >= 3 * len(PROMPT) - 20


def test_a_draft_that_never_read_the_prompt_catches_up(tmp_path):
    serve_once(tmp_path, ask(), "STANDALONE")
    assert not [file for file in files(tmp_path) if file.stem.endswith("-1")]
    with fake_life(tmp_path, "STANDALONE", speculative_adaptive=False) as loop:
        watch_drafts(loop.drafter, check_draft)
        assert served_from_disk(loop, ask(max_new_tokens=9)) == 40
        assert loop.load().accepted_drafts


def test_a_retracted_request_resumes_from_disk_and_counts_no_more_cached_tokens(tmp_path):
    with fake_life(tmp_path, tokens=64, schedule_conservativeness=0.0) as loop:
        loop.add(ask([1], "first", max_new_tokens=62))
        loop.add(ask(rid="second", max_new_tokens=20))
        answers = {}
        while loop.busy:
            step(loop, answers)
            wait_for_writes(loop)
        last = answers["second"].last
        assert (last.retractions, last.cached_tokens, last.disk_tokens) == (1, 0, 0)
        assert loop.load().prefilled_tokens <= 1 + len(PROMPT) + 4


@pytest.mark.parametrize(("pool_tokens", "pages"), [(256, 6), (16, 4)])
def test_an_engine_touches_the_memory_for_the_latest_text_within_its_pool(tmp_path, monkeypatch, pool_tokens, pages):
    for prompt in (PROMPT, OTHER[:26]):
        serve_once(tmp_path, ask(prompt))
    touched = []
    monkeypatch.setattr(Pages, "import_page", lambda _, group, number, data: touched.append(number))
    with fake_life(tmp_path, tokens=pool_tokens):
        assert touched == list(range(pages))


def test_a_salt_has_its_own_files(tmp_path):
    salts = ["", "tenant", "../other", "tenant", ""]
    assert [serve_once(tmp_path, ask(salt=salt)) for salt in salts] == [0, 0, 0, 40, 40]


def test_events_announce_pages_from_disk_when_they_are_in_the_pool(tmp_path):
    events = []
    for from_disk in (0, 40):
        with fake_life(tmp_path, kv_events_config='{"publisher": "zmq", "endpoint": "tcp://127.0.0.1:0"}') as loop:
            journal = loop.publisher.journal
            loop.publisher.publish = lambda: None
            assert [kind for kind, _ in journal.take()] in ([], ["cleared"])
            assert served_from_disk(loop, ask()) == from_disk
            events.append(journal.as_events(journal.take()))
    assert events[0] == events[1]
    assert len(events[1][0]["block_hashes"]) == 10


def test_a_flush_deletes_the_files_of_its_own_model(tmp_path):
    serve_once(tmp_path, ask(), page_size=8)
    with fake_life(tmp_path) as loop:
        for _ in range(2):
            assert served_from_disk(loop, ask()) == 0
            assert loop.flush_cache()
    assert len(files(tmp_path)) == 5
    assert serve_once(tmp_path, ask(), page_size=8) == 40
