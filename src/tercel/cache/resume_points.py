"""Resume points: where later requests are likely to branch off a text, and what a snapshot is worth there."""

from collections.abc import Callable, Sequence
from enum import IntEnum

from tercel.cache.radix import Node

# A chat prompt ends in a generation header, which opens the assistant's turn, and is shorter than this. When the next
# turn's prompt is rendered, the template may leave out that header's end.
_HEADER_TOKENS = 16
# Each `Worth.EDIT` point is this many times as far from the prompt's end as the last, so a late edit costs little.
_SPACING = 8


class Worth(IntEnum):
    """Under pressure, a snapshot stays cached for a time in proportion to its worth."""

    EDIT = 1  # inside a prompt, for a request that changes what follows
    PROMPT_END = 2
    TEXT_END = 3
    FORK = 8  # where a second text branches off a first
    # Before the generation header. It serves every kind of next turn, at worst by reading one reply again.
    HEADER = 16
    # Where a third text branches off too, as after a system prompt. Every request that passes through it renews it.
    SHARED = 17


def resume_points(
    path: Sequence[Node], hit: int, usable: int, length: int, whole_pages: Callable[[int], int]
) -> dict[int, Worth]:
    """A prompt's resume points, in pages. Snapshots are taken there, and the prompt cache saves the windows there.

    The prompt has `length` tokens. The request's first `usable` tokens may come from the cache. They match `path` in
    the radix tree, and the request resumes after `hit` nodes of that path. After a retraction, `usable`, `path` and
    `hit` may reach into the reply.
    """
    end = whole_pages(usable)
    header = whole_pages(length - _HEADER_TOKENS)
    if header < hit <= whole_pages(length):  # the hit has skipped that page, so no snapshot can be taken there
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
