"""What a visitor does on the page."""

from playwright.sync_api import expect

KEY = "page-kéy"
COUNT = "one two three four five " * 4 + "one"
ANIMALS = "cat dog bird fish " * 4 + "cat"


def button(page, name):
    return page.get_by_role("button", name=name)


def unlock(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_label("API key").press("Enter")


def ask(page, text, max_tokens=8):
    page.get_by_label("Most tokens").fill(str(max_tokens))
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def last_reply(page):
    """Wait for the answer to end."""
    expect(button(page, "Answer again")).to_be_visible()
    return page.locator(".reply").last
