"""Flags, probes, load, cancellation, and the ways in which a worker ends."""

import contextlib
import socket
import time

import openai
import pytest
import xxhash

from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.fleet.dynamo.config import DynamoConfig
from tercel.fleet.dynamo.launch import launch
from tercel.server.config import ServerConfig
from tests.support.dynamo import MODEL_NAME, dynamo_fleet
from tests.support.server import engine_of

pytestmark = [pytest.mark.dynamo, pytest.mark.filterwarnings("ignore:deprecated")]  # openai, of completions

STORY = {"model": MODEL_NAME, "prompt": "Once upon a time", "max_tokens": 60, "temperature": 1.0, "logprobs": 0}
MIGRATIONS = "dynamo_frontend_model_migration_total"


@pytest.fixture(scope="module")
def mortal_fleet(eagle_flags):
    with dynamo_fleet(*eagle_flags, frontend_flags=("--migration-limit", 1)) as fleet:
        yield fleet


@pytest.fixture
def pair(mortal_fleet, eagle_flags):
    """The fleet, with a new worker for each that has ended."""
    for index, worker in enumerate(mortal_fleet.workers):
        if worker.process.poll() is not None:
            mortal_fleet.workers[index] = mortal_fleet.start_worker(*eagle_flags).wait_until_ready()
    return mortal_fleet


def stream(fleet, **options):
    extra = {"ignore_eos": True, "nvext": {"extra_fields": ["worker_id"]}} | options.pop("extra_body", {})
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    return fleet.openai().completions.create(**(STORY | options), extra_body=extra)


def interrupted(fleet, interrupt, **options):
    """Stream a story, and call `interrupt` with its worker after five chunks. Returns the chunks and the worker."""
    chunks = stream(fleet, **options)
    head = [next(chunks) for _ in range(5)]
    [worker] = [worker for worker in fleet.workers if worker.id == head[0].nvext["worker_id"]["decode_worker_id"]]
    interrupt(worker)
    try:
        return [*head, *chunks], worker
    finally:
        worker.process.wait(600)


def kill_engine(worker):
    engine_of(worker).kill()


def story(chunks):
    choices = [choice for chunk in chunks for choice in chunk.choices]
    scores = [score for choice in choices for score in choice.logprobs.token_logprobs]
    return "".join(choice.text for choice in choices), scores, choices[-1].finish_reason


def test_an_unseeded_stream_survives_a_dead_engine(pair):
    before = pair.metric(MIGRATIONS)
    chunks, worker = interrupted(pair, kill_engine)
    assert pair.metric(MIGRATIONS) == before + 1
    assert (worker.process.returncode, "error: the engine process was ended by signal 9" in worker.log()) == (1, True)
    seed = int.from_bytes(xxhash.xxh3_64_digest(chunks[0].id.removeprefix("cmpl-").encode()), signed=True)
    assert story(chunks) == story(stream(pair, seed=seed))


def test_sigterm_lets_a_stream_finish_and_takes_the_card_away(pair):
    before = pair.metric(MIGRATIONS)
    chunks, worker = interrupted(pair, lambda worker: worker.process.terminate())
    assert (len(story(chunks)[1]), pair.metric(MIGRATIONS), worker.process.returncode) == (60, before, 0)
    for words in ("Backend: cpu", "Stopping on SIGTERM", "Finishing 1 open requests", "INFO Stopped"):
        assert words in worker.log()
    assert worker.url not in str(pair.cards())


def test_a_stream_that_outlasts_the_drain_migrates(pair):
    def stop_at_once(worker):
        worker.process.terminate()
        worker.wait_until(lambda: "signal again" in worker.log(), "the drain")
        worker.process.terminate()

    expected = story(stream(pair, seed=8))
    before = pair.metric(MIGRATIONS)
    chunks, worker = interrupted(pair, stop_at_once, seed=8)
    assert (story(chunks), pair.metric(MIGRATIONS), worker.process.returncode) == (expected, before + 1, 0)


@pytest.mark.parametrize("options", [{"n": 2}, {"extra_body": {"guided_regex": "[a-z ]{900}"}}], ids=["n", "grammar"])
def test_what_a_replay_would_spoil_ends_in_an_error(pair, options):
    with pytest.raises(openai.APIError):
        interrupted(pair, kill_engine, **options)
    assert sorted(worker.process.poll() or 0 for worker in pair.workers) == [0, 1]


def test_a_seeded_stream_survives_a_killed_worker(pair):
    """The last to use this fleet: Dynamo lists a killed worker for seconds, and trying it spends a migration."""
    expected = story(stream(pair, seed=7))
    before = pair.metric(MIGRATIONS)
    chunks, _ = interrupted(pair, lambda worker: worker.process.kill(), seed=7)
    assert story(chunks) == expected
    assert pair.metric(MIGRATIONS) == before + 1
    usage = chunks[-1].usage
    assert (usage.completion_tokens, usage.prompt_tokens >= 4 + 5) == (60, True)  # the replay counts as prompt too


def test_load_reports_make_the_frontend_shed_requests(eagle_flags):
    """The router's own count leaves output out, so only the worker's report can reach the threshold."""
    flags = ("--active-decode-blocks-threshold", 0.01)
    with dynamo_fleet(*eagle_flags, workers=1, frontend_flags=flags) as fleet:

        def status():
            time.sleep(0.1)
            return fleet.http.post("/v1/completions", json=STORY | {"max_tokens": 1}).status_code

        with stream(fleet, max_tokens=2000):
            fleet.frontend.wait_until(lambda: status() == 529, "the frontend to shed load")
        fleet.frontend.wait_until(lambda: status() == 200, "the frontend to take requests again")


@pytest.mark.parametrize("mode", ["tokens", "text"])
def test_a_client_that_leaves_frees_its_request(fleet, text_worker, mode):
    def total(name):
        return sum(fleet.metric(f"sglang:{name}", worker) for worker in workers)

    workers, model = (fleet.workers, MODEL_NAME) if mode == "tokens" else ([text_worker], "text")
    before = total("num_aborted_requests_total")
    with stream(fleet, model=model, max_tokens=900, n=2) as chunks:
        next(chunks)
        assert total("num_used_tokens") > 0
    fleet.frontend.wait_until(lambda: total("num_used_tokens") == 0, "the pages to be freed")
    assert total("num_aborted_requests_total") == before + 2


def test_probes_generate_and_keep_a_worker_healthy(fleet, text_worker):
    before = fleet.metric("sglang:generation_tokens_total", text_worker)
    text_worker.wait_until(lambda: fleet.metric("sglang:generation_tokens_total", text_worker) > before, "a probe")
    text_worker.wait_until(lambda: fleet.http.get(f"{text_worker.url}/health").status_code == 200, "health")
    text_worker.wait_until(lambda: " ended after " in text_worker.log(), "--log-requests")


def test_text_mode_refuses_an_overlong_prompt_with_its_code(fleet, text_worker):
    reply = fleet.http.post("/v1/completions", json={"model": "text", "prompt": "word " * 3000})
    assert (reply.status_code, "context_length_exceeded" in reply.json()["message"]) == (400, True)


def test_allowed_origins_is_refused_since_no_browser_talks_to_a_worker():
    with pytest.raises(LoadError, match="--allowed-origins is not supported under Dynamo"):
        launch(EngineConfig("unread"), ServerConfig(allowed_origins="*", log_level="warning"), DynamoConfig(), "unused")


def test_what_cannot_work_is_refused_by_name(fleet):
    def binds(port):  # the system's own choice of a port would be too high for Dynamo
        with contextlib.suppress(OSError):
            taken.bind(("127.0.0.1", port))
            return True

    with socket.socket() as taken:
        cases = {
            "--api-key is not supported under Dynamo": ("--api-key", "secret"),
            "start that many workers": ("--dp-size", 2),
            "--namespace may have only": ("--namespace", "a.b"),
            "--port must be at most 32767": ("--port", 40000),
            "its own --port": ("--port", next(filter(binds, range(20000, 2**15)))),
        }
        taken.listen()
        for cause, worker in {cause: fleet.start_worker(*flags) for cause, flags in cases.items()}.items():
            assert (worker.process.wait(600), cause in worker.log()) == (1, True), worker.log()
