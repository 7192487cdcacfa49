"""Random schedules on the fake model, over restarts that lose and damage files, with the page audit after each step."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.disaggregation.pair import settle
from tests.engine.test_schedules import check_draft, random_groups, random_request
from tests.prompt_cache.lives import FILE_BYTES, fake_life, files
from tests.support.fake import RECURRENT, fake_engine
from tests.support.running import run, step, watch_drafts

SEEDS = {"NGRAM": 16, "STANDALONE": 24, "EAGLE": 20}


def random_life(rng, folder, algorithm, model, **flags):
    """Engines that share a folder have one model and page size, but may differ in all else."""
    return fake_life(
        folder,
        algorithm,
        tokens=rng.choice([48, 48, 64, 256]),
        spare_pages=rng.choice([0, 2, None]),
        chunked_prefill_size=rng.choice([3, 8, -1]),
        max_running_requests=rng.choice([1, 3, 8]),
        schedule_conservativeness=rng.choice([0.0, 0.0, 1.0]),
        speculative_adaptive=rng.random() < 0.25,
        speculative_num_steps=rng.randint(1, 3),
        speculative_eagle_topk=rng.randint(1, 2),
        prompt_cache_gb=rng.choice([8, 30, 1000, 1000]) * FILE_BYTES / 1e9,
        **model,
        **flags,
    )


def spoil_some_files(rng, folder):
    for file in sorted(files(folder)):
        if rng.random() < 0.03:
            file.unlink()
        elif rng.random() < 0.03:
            file.write_bytes(file.read_bytes()[:-1] + b"\xff")


def check_answers(requests, answers, expectations, seen):
    for entry in requests:
        answer = answers[entry.rid]
        expected = expectations[entry.rid]
        last = answer.last
        if answer.finish.reason == "abort":
            assert answer.logprobs == expected.logprobs[: len(answer.tokens)]
            seen["aborts"] += 1
            continue
        assert answer == expected
        assert last.disk_tokens <= last.cached_tokens < len(entry.prompt) - last.transferred_tokens
        seen.update(from_disk=bool(last.disk_tokens), retractions=last.retractions)
        seen["after a hit in memory"] += 0 < last.disk_tokens < last.cached_tokens


def random_model(rng, algorithm):
    return {"page_size": rng.choice([1, 2, 3, 4]), **random_groups(rng, algorithm)}


def run_lives(rng, folder, algorithm, plain, seen):
    model = random_model(rng, algorithm)
    stems = [rng.choices(range(1, 6), k=24) for _ in range(2)]
    known = [random_request(rng, rid, stems, room=48) for rid in range(7)]
    expectations = {entry.rid: run(plain, [entry])[0] for entry in known}
    for _ in range(3):
        requests = rng.sample(known, 5)
        arriving = requests.copy()
        answers = {}
        with random_life(rng, folder, algorithm, model) as loop:
            if loop.drafter:
                watch_drafts(loop.drafter, check_draft)
            while arriving or loop.busy:
                while arriving and rng.random() < 0.6:
                    loop.add(arriving.pop())
                if rng.random() < 0.03:
                    loop.abort(rng.choice(requests).rid)
                step(loop, answers)
            assert loop.load().held_tokens == 0
        assert len(files(folder)) * FILE_BYTES <= round(loop.info.config.prompt_cache_gb * 1e9)
        check_answers(requests, answers, expectations, seen)
        restored = sum(bool(answer.last.disk_tokens) for answer in answers.values())
        seen["snapshots"] += restored * (RECURRENT in model["windows"])
        seen["windows"] += restored * any(isinstance(window, int) for window in model["windows"])
        spoil_some_files(rng, folder)


@pytest.mark.parametrize("algorithm", SEEDS)
def test_any_schedule_gives_the_answer_of_plain_decoding_alone_and_cold(algorithm, tmp_path, caplog):
    plain = fake_engine(disable_radix_cache=True)
    seen = Counter()
    for seed in range(SEEDS[algorithm]):
        run_lives(random.Random(f"{algorithm} {seed}"), tmp_path / str(seed), algorithm, plain, seen)
    assert all(seen[event] for event in ("aborts", "retractions", "after a hit in memory", "snapshots", "windows")), (
        seen
    )
    assert seen["from_disk"] > SEEDS[algorithm], seen
    assert "was damaged" in caplog.text
    assert "cannot write" not in caplog.text


@pytest.mark.parametrize("algorithm", ["STANDALONE", "EAGLE"])
def test_a_prefill_and_a_decode_worker_share_a_folder(algorithm, tmp_path, caplog):
    plain = fake_engine(disable_radix_cache=True)
    seen = Counter()
    for seed in range(5):
        rng = random.Random(f"{algorithm} {seed}")
        model = random_model(rng, algorithm)
        stems = [rng.choices(range(1, 6), k=24)]
        requests = [random_request(rng, rid, stems, room=48) for rid in range(5)]
        expectations = {entry.rid: run(plain, [entry])[0] for entry in requests}
        for _ in range(2):
            with (
                random_life(rng, tmp_path / str(seed), algorithm, model, disaggregation_mode="prefill") as prefill,
                random_life(rng, tmp_path / str(seed), algorithm, model, disaggregation_mode="decode") as decode,
            ):
                watch_drafts(decode.drafter, check_draft)
                for entry in requests:
                    prefill.add(entry.for_prefill())
                prefilled = {}
                answers = {}
                while prefill.busy or decode.busy:
                    step(prefill, prefilled)
                    while prefilled:
                        rid, outcome = prefilled.popitem()
                        seen["prefills from disk"] += bool(outcome.last.disk_tokens)
                        decode.add(replace(requests[int(rid)], hand_off=outcome.last.hand_off))
                    step(decode, answers)
                settle(prefill, decode)
            check_answers(requests, answers, expectations, seen)
            seen["transfers"] += sum(bool(answer.last.transferred_tokens) for answer in answers.values())
    assert seen["prefills from disk"] > 1, seen
    assert seen["transfers"] > 8, seen
    assert not caplog.text
