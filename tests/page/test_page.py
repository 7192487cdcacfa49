"""The chat page in Chromium, against a real server with an API key."""

import math
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.server import serve, wait_for

KEY = "page-key"
REPEAT = "red green blue black white " * 4 + "red"
MARKUP = '<img src="x" onerror="document.title=1"><b>é🦅</b>'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server():
    # Under this template the model continues the first message, so a test can make it write markup.
    flags = ["--chat-template", "{% for message in messages %}{{ message.content }}{% endfor %}"]
    with serve("--threads", 1, "--api-key", KEY, "--no-speculative-adaptive", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def page(browser, server):
    """An unlocked page. It may ask nothing of other hosts, raise nothing, and break none of its policy."""
    page = browser.new_page()
    faults = []
    page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.goto(server.url)
    for key, outcome in (
        ("wrong", page.get_by_text("That API key is wrong.")),
        (KEY, page.get_by_text("SmolLM2-135M")),
    ):
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Connect").click()
        expect(outcome).to_be_visible()
    yield page
    page.close()
    assert faults == []


def ask(page, text, max_tokens=24):
    page.get_by_label("Most tokens").fill(str(max_tokens))
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def last_reply(page):
    expect(page.get_by_role("button", name="Answer again")).to_be_enabled()
    return page.locator(".reply").last


def test_tokens_show_their_origin_and_alternatives(page, server):
    ask(page, REPEAT)
    tokens = last_reply(page).locator("span")
    expected = server.openai(KEY).chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": REPEAT}],
        max_tokens=24,
        temperature=0,
        logprobs=True,
        top_logprobs=5,
        extra_body={"return_spec_tokens_details": True},
    )
    entries = expected.choices[0].logprobs.content
    assert tokens.all_text_contents() == [entry.token for entry in entries]
    origins = tokens.evaluate_all("spans => spans.map(span => span.className)")
    assert origins == ["drafted" if entry.drafted else "target" for entry in entries]
    assert len(set(tokens.evaluate_all("spans => spans.map(span => getComputedStyle(span).backgroundColor)"))) == 2

    tokens.nth(5).hover()
    shares = [f"{math.exp(other.logprob):.1%}" for other in entries[5].top_logprobs]
    expect(page.get_by_role("tooltip").locator("div span:last-child")).to_have_text(shares)

    assert float(page.locator("#acceptance b").text_content()) > 1
    for plot in ("speed", "acceptance", "cache"):
        expect(page.locator(f"#{plot} b")).to_have_text(re.compile("^[1-9]|^0\\."))
        expect(page.locator(f"#{plot} polyline")).to_have_attribute("points", re.compile(r"^[\d.,]+( [\d.,]+)+$"))

    page.get_by_label("Speculate").uncheck()
    page.get_by_role("button", name="Answer again").click()
    assert last_reply(page).text_content() == expected.choices[0].message.content
    assert (page.locator(".reply").count(), last_reply(page).locator(".drafted").count()) == (2, 0)


def test_markup_stays_text(page):
    ask(page, "\n".join([MARKUP] * 5), max_tokens=40)
    assert MARKUP in last_reply(page).text_content()
    assert (page.locator("#chat img, #chat b").count(), page.title()) == (0, "Tercel")


def test_a_refusal_is_shown_and_stop_frees_the_request(page, server):
    ask(page, REPEAT, max_tokens=100_000)
    expect(page.get_by_role("alert")).to_contain_text("exceed the context length")

    ask(page, REPEAT, max_tokens=8000)
    expect(page.locator(".reply span").first).to_be_attached()
    page.get_by_role("button", name="Stop").click()
    assert last_reply(page).locator("span").count() < 8000
    headers = {"Authorization": f"Bearer {KEY}"}
    aborted = re.compile(r"num_aborted_requests_total\S* 1")
    wait_for(lambda: aborted.search(server.http.get("/metrics", headers=headers).text), "the abort")
