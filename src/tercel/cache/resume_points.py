"""Where later requests are likely to leave a request's text, and what it is worth to be able to resume there."""

from collections.abc import Callable, Sequence
from enum import IntEnum

from tercel.cache.radix import Node

# A template renders an earlier turn without the end of its generation header, which is shorter than this.
_HEADER_TOKENS = 16
# Each further point is this many times as far from the prompt's end, so a late edit costs little.
_SPACING = 8


class Worth(IntEnum):
    """Under pressure, a snapshot stays cached for a time in proportion to its worth."""

    EDIT = 1  # inside a prompt
    PROMPT_END = 2
    TEXT_END = 3
    FORK = 8  # where a second text leaves a first
    # Before the generation header. It serves every kind of next turn, at worst by reading one reply again.
    HEADER = 16
    # Where a third text leaves too, as after a system prompt. Every request that passes through it renews it.
    SHARED = 17


def resume_points(
    path: Sequence[Node], hit: int, usable: int, length: int, whole_pages: Callable[[int], int]
) -> dict[int, Worth]:
    """A prompt's points, in pages, for a model with recurrent layers.

    The prompt has `length` tokens. Of the request's tokens, `usable` may come from the cache. They follow `path` in the
    radix tree, and the request resumes after `hit` nodes of it. After a retraction, all these may reach into the reply.
    """
    end = whole_pages(usable)
    header = whole_pages(length - _HEADER_TOKENS)
    if header < hit <= whole_pages(length):  # the request will not pass the earlier page
        header = hit
    points = [(end, Worth.PROMPT_END), (header, Worth.HEADER)]
    if path and len(path) < end:
        if path[-1].forked:
            points.append((len(path), Worth.SHARED))
        elif path[-1].children:  # a chat's next turn forks too, but within a page of its hit
            points.append((len(path), Worth.FORK if len(path) > hit + 1 else Worth.EDIT))
    distance = _SPACING * _HEADER_TOKENS
    while distance < length:
        points.append((whole_pages(length - distance), Worth.EDIT))
        distance *= _SPACING
    return dict(sorted(points))  # of two worths for one page, the greater comes last
