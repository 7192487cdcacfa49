"""How the users' messages of synthetic prompts start and end.

From a bare template, a model asks much the same few things. A random topic widens the vocabulary, and a task with a
long text gives answers that quote their context.
"""

import random
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

FOLLOW_UP_CHANCE = 0.3


class Opener(NamedTuple):
    """A message is one of `starts`, then what the model writes, then one of `ends`."""

    weight: int
    starts: Sequence[str]
    tokens: tuple[int, int] | None = None  # the range of the limit on what the model writes
    ends: Sequence[str] = ("",)
    fills_up: bool = False  # the model may not stop before the limit


_TEXT_STARTS = ("The <topic>", "<Topic>", "In <year>,", "A", "When", "On", "According to", "It", "<Topic> and <topic>")
_TEXT_TASKS = (
    "Summarize the following text.",
    "Give a short summary of this news article:",
    "What are the main points of this report?",
    "Rewrite this in plain language:",
    "Correct any mistakes in this passage:",
)
_LANGUAGES = ("English", "French", "German", "Spanish", "Italian")

FIRST = (
    Opener(16, [""], (120, 160)),
    Opener(
        14,
        ["Write a", "Explain", "Describe", "Imagine you are", "Pretend to be", "I need", "Can you", "How", "Compare"],
        (60, 100),
    ),
    Opener(
        14,
        [
            "Write a story about <topic> and <topic>.",
            "Write an email about <topic>.",
            "Write a blog post on <topic>.",
            "Tell me about <topic>.",
            "Explain the history of <topic>.",
            "Give me some advice on <topic>.",
            "How are <topic> and <topic> related?",
        ],
    ),
    Opener(
        14,
        ["Who", "When did", "Where is the <topic>", "What is the <topic>", "Which <topic>", "who was", "what does"],
        (12, 24),
    ),
    Opener(
        14,
        [
            "A <topic> costs $<number>",
            "There are <number>",
            "If <number>",
            "Maria has <number>",
            "A shop sells",
            "Each day, Tom",
            "Solve this word problem:",
            "Find the",
        ],
        (60, 100),
    ),
    Opener(5, ["Write a Python function that", "Implement", "Here is my code:\n```"], (60, 120)),
    Opener(
        8,
        [f"Translate this into <language>: {start}" for start in ("The", "I", "Die", "Le", "El", "Es", "Il", "Wir")],
        (20, 50),
    ),
    Opener(8, [f"{task}\n\n{start}" for task in _TEXT_TASKS for start in _TEXT_STARTS], (120, 500), fills_up=True),
    Opener(
        7,
        [f"{title}\n{start}" for title in ("Read this passage.\n", "<Topic>") for start in _TEXT_STARTS],
        (120, 500),
        ["\n\nWhat does the text say about this?", "\n\nWho or what is described here?", "\n\nList the key facts."],
        fills_up=True,
    ),
)
FOLLOW_UPS = (
    Opener(2, [""], (40, 80)),
    Opener(1, ["Summarize that.", "Make it shorter.", "Put that in a list.", "Say that more formally.", "Why?"]),
)


def fill(text: str, rng: random.Random, topics: Sequence[str]) -> str:
    """Replace each `<placeholder>` in the text with a random value."""

    def topic() -> str:
        return rng.choice(topics or ["nature"])

    fillers: dict[str, Callable[[], str]] = {
        "topic": topic,
        "Topic": lambda: topic().capitalize(),
        "number": lambda: str(rng.randint(2, 120)),
        "year": lambda: str(rng.randint(1800, 2024)),
        "language": lambda: rng.choice(_LANGUAGES),
    }
    return re.sub("<(\\w+)>", lambda match: fillers[match[1]](), text)
