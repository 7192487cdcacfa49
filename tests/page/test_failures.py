"""The chat page when something goes wrong: it names the cause, and keeps the visitor's text."""

import contextlib
import re
import subprocess
import sys

import psutil
import pytest
from playwright.sync_api import expect

from tests.page.steps import ANIMALS, COUNT, KEY, ask, button, last_reply, unlock
from tests.support.server import SMALL_MODEL, wait_for


def expect_refusal(page, words, kept):
    expect(page.get_by_role("alert")).to_contain_text(words)
    expect(page.get_by_label("Message")).to_have_value(kept)


def test_answer_again_answers_the_question_that_failed(page):
    ask(page, COUNT)
    last_reply(page)
    page.get_by_label("Temperature").fill("-1")
    ask(page, ANIMALS)
    expect_refusal(page, "“Temperature” must be a number from 0 to 2.", ANIMALS)
    page.get_by_label("Temperature").fill("0")
    button(page, "Answer again").click()
    assert last_reply(page).text_content().split()[0] == "dog"
    assert page.locator(".user").all_text_contents() == [COUNT, ANIMALS]
    expect(page.get_by_label("Message")).to_have_value("")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_refused_question_is_kept_and_leaves_no_trace_in_the_chat(page):
    for text, max_tokens, words in (
        (COUNT, 1.5, "“Most tokens” must be a whole number"),
        (COUNT, 100_000, "does not fit the model's context"),
        ("1" * 9000, 8, "does not fit the model's context"),
        ("a" * 100_000, 8, "more text than the server takes"),
    ):
        ask(page, text, max_tokens)
        expect_refusal(page, words, text)
        last_reply(page)
    with page.expect_request("**/completions") as sent:
        ask(page, ANIMALS)
    assert sent.value.post_data_json["messages"] == [{"role": "user", "content": ANIMALS}]
    assert page.locator(".user").all_text_contents() == [ANIMALS]


def test_a_double_click_sends_once_and_stop_frees_the_request(page, server):
    def aborted():
        metrics = server.http.get("/metrics", headers={"x-api-key": KEY.encode()}).text
        return re.search(r"num_aborted_requests_total\S* ([\d.]+)", metrics)[1]

    before = aborted()
    page.get_by_label("Most tokens").fill("")
    page.get_by_label("Message").fill(COUNT)
    button(page, "Send").dblclick()
    expect(page.locator(".reply span").first).to_be_attached()
    button(page, "Stop").click()
    last_reply(page)
    assert (page.locator(".reply").count(), page.locator(".mark").all_text_contents()) == (1, ["Stopped"])
    wait_for(lambda: aborted() != before, "the abort")


def test_a_locked_server_asks_for_its_key_in_plain_words(blank, server):
    blank.goto(server.url)
    expect(blank.get_by_role("status")).to_have_text("This server needs its API key.")
    button(blank, "Why do falcons").click()
    expect_refusal(blank, "This server needs its API key. Enter it below.", "Why do falcons dive so fast?")
    for key, words in ((f"“{KEY}”", "Try it without the quotation marks."), ("wrong", "That API key is wrong.")):
        unlock(blank, key)
        expect(blank.get_by_role("alert")).to_have_text(re.compile(f"{words}$"))
    unlock(blank, f" {KEY}\N{ZERO WIDTH SPACE}")
    expect(blank.get_by_role("status")).to_have_text("page-model")
    expect(blank.get_by_label("Message")).to_be_focused()


@pytest.fixture
def loading(tmp_path):
    """A server whose engine is paused while it loads: its URL and its two processes."""
    log_file = tmp_path / "log"
    command = [sys.executable, "-m", "tercel", "serve", SMALL_MODEL, "--port", "0", "--threads", "1"]
    with log_file.open("w") as log, subprocess.Popen(command, stderr=log) as front_end:
        engine = wait_for(psutil.Process(front_end.pid).children, "the engine")[0]
        try:
            wait_for(lambda: "tercel.cli.child" in engine.cmdline(), "the engine's own program")
            engine.suspend()
            url = wait_for(lambda: re.search(r"Listening at (\S+)", log_file.read_text()), "the port")[1]
            yield url, front_end, engine
        finally:
            front_end.terminate()
            with contextlib.suppress(psutil.NoSuchProcess):
                engine.resume()


def test_the_page_follows_a_server_from_loading_to_gone(blank, loading):
    url, front_end, engine = loading
    blank.goto(url)
    expect(blank.get_by_role("status")).to_contain_text("the model is still loading")
    ask(blank, "Hi")
    expect_refusal(blank, "the model is still loading", "Hi")

    engine.resume()
    expect(blank.get_by_role("status")).to_have_text(SMALL_MODEL)
    ask(blank, "Write a very long story.", max_tokens="")
    expect(blank.locator(".reply span").first).to_be_attached()

    front_end.kill()
    expect(blank.get_by_role("alert")).to_have_text("The connection to the server was lost.")
    expect(blank.locator(".mark")).to_have_text("Broke off")
    ask(blank, "Hello?")
    expect_refusal(blank, "The server is not answering.", "Hello?")
    expect(blank.get_by_role("status")).to_contain_text("The server is not answering.")
