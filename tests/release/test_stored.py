"""Today's code uses the files that each release stored, and writes files that their readers still understand."""

import json
import shutil

import pytest

import tercel
from tests.release import facts, stored
from tests.release.facts import PINNED, assert_kept, read_pinned, shape

_FUTURE_VERSION = 999


@pytest.fixture
def folder(tmp_path):
    return stored.prepare(tmp_path)


@pytest.fixture
def progress_file(release, folder):
    """The record of a copy of the release's unfinished run."""
    return shutil.copytree(PINNED / release / "unfinished", folder / "head" / "unfinished") / "progress.json"


def accepted(drafts):
    return sum(length * passes for entry in drafts for length, passes in enumerate(entry["accepted"]))


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_head_drafts_as_it_did(release, chat_model):
    pinned = read_pinned(release, "drafts")
    today = stored.drafts(chat_model, PINNED / release / "head")
    assert accepted(pinned) > 5 * len(pinned)
    # The kernels are the portable ones, but NumPy's rounding on another CPU may still tip a near tie.
    assert sum(old != new for old, new in zip(pinned, today, strict=True)) <= 3


def test_a_head_of_a_later_format_is_refused_by_name(release, chat_model, tmp_path):
    head = shutil.copytree(PINNED / release / "head", tmp_path / "head")
    config = json.loads((head / "config.json").read_text())
    config["tercel"]["format_version"] = _FUTURE_VERSION
    (head / "config.json").write_text(json.dumps(config))
    with pytest.raises(tercel.LoadError, match=f"format version {_FUTURE_VERSION}"):
        stored.drafts(chat_model, head)


def test_an_unfinished_run_trains_on_from_where_it_was(release, folder, progress_file):
    record = json.loads(progress_file.read_text())
    before = record["progress"]
    # The run is moved to the end of a long budget, where the learning rate is low and no conversations are due.
    before |= {"generation_seconds": 36_000, "seconds": 59_400}
    progress_file.write_text(json.dumps(record))
    first_step = stored.train_until(folder, r"([\d,]+) steps, loss", minutes=1000)[1]
    assert first_step == f"{before['steps'] + 1:,}"
    assert json.loads(progress_file.read_text())["progress"]["generated_tokens"] == before["generated_tokens"]

    assert "Held out" in stored.finish_training(folder).stderr
    assert accepted(stored.drafts(folder / "model", folder / "head")) > 0.8 * accepted(read_pinned(release, "drafts"))
    config = json.loads((folder / "head" / "config.json").read_text())
    assert_kept({"stamp": shape(read_pinned(release, "head/config")["tercel"])}, {"stamp": shape(config["tercel"])})


def test_a_run_of_a_later_format_is_refused_by_name(folder, progress_file):
    record = json.loads(progress_file.read_text())
    progress_file.write_text(json.dumps(record | {"format version": _FUTURE_VERSION}))
    refusal = facts.tercel(*stored.TRAIN, "--minutes", 0.05, cwd=folder)
    assert refusal.returncode == 1
    assert "format version" in refusal.stderr


def test_answer_files_keep_their_format(release, folder):
    pinned = read_lines(PINNED / release / "answers.jsonl")
    today = read_lines(stored.write_answers(folder))
    for old, new in zip(pinned, today, strict=True):
        assert {key: new.get(key) for key in old} == old


def test_bench_reports_keep_their_format(release, folder):
    pinned = read_pinned(release, "bench")
    today = json.loads(stored.write_bench_report(folder).read_text())
    assert_kept({"report": shape(pinned)}, {"report": shape(today)})
    assert pinned["options"].items() <= today["options"].items()
    for key in ("requests", "prompt_tokens"):
        assert today["servers"][0]["all"][key] == pinned["servers"][0]["all"][key]


@pytest.mark.parametrize("quantization", stored.QUANTIZATIONS)
def test_a_packed_cache_is_used_rightly_or_rebuilt(release, tmp_path, quantization):
    model = stored.write_wide_model(tmp_path / "model")
    stored.unpack_cache(PINNED / release / "packed.zip", model, tmp_path / "old")
    fresh = stored.quantised_logprobs(model, tmp_path / "new", quantization=quantization)
    assert list((tmp_path / "new" / "tercel").iterdir()), "the model is too small to be cached"
    assert stored.quantised_logprobs(model, tmp_path / "old", quantization=quantization) == fresh
