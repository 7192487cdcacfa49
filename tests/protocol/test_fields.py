"""What `WireStruct.read` accepts, and how it words a refusal."""

from typing import Annotated, ClassVar, Literal

import numpy as np
import pytest
from msgspec import UNSET, Meta, UnsetType, field

from tercel.core.errors import RequestError
from tercel.protocol.fields import Object, WireStruct


class Part(WireStruct):
    kind: Literal["a", "b"]


class Body(WireStruct):
    unsupported: ClassVar = {"beams": 1}

    count: Annotated[int, Meta(ge=1, le=9)] = 1
    seed: int | None = field(default=None, name="random_seed")
    limit: int | UnsetType | None = UNSET
    scale: float = 1.0
    prompt: str | list[int] | list[list[int]] = ""
    schema: Object | None = None
    part: Part | None = None
    parts: list[Part] = field(default_factory=list)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"count": None, "parts": None, "unknown": 1}, Body()),
        ({"limit": None}, Body(limit=None)),
        ({"count": 3.0, "random_seed": 2**64 - 1}, Body(count=3, seed=2**64 - 1)),
        ({"scale": np.float64(0.5), "prompt": np.str_("a")}, Body(scale=0.5, prompt="a")),
        ({"prompt": [[1], []], "schema": {"maximum": 2**70}}, Body(prompt=[[1], []], schema={"maximum": 2**70})),
        ({"parts": [{"kind": "b"}]}, Body(parts=[Part("b")])),
        *(({"beams": off}, Body()) for off in (None, 1, np.int64(1), "", [], {})),
    ],
)
def test_accepted(given, expected):
    body = Body.read(given)
    assert body == expected
    assert type(body.count) is int


PROMPT = "prompt must be a Unicode string or a list of integers or a list of lists of integers, not "


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([1], "the body must be an object, not [1]"),
        ({"count": "3"}, "count must be an integer, not '3'"),
        ({"count": True}, "count must be an integer, not True"),
        ({"count": 10.0}, "count must be from 1 to 9, not 10"),
        ({"random_seed": 2**64}, f"random_seed must be an integer, not {2**64}"),
        ({"scale": "1"}, "scale must be a number, not '1'"),
        ({"prompt": [1, [2]]}, PROMPT + "[1, [2]]"),
        ({"prompt": {1}}, PROMPT + "{1}"),
        ({"prompt": "\ud800"}, PROMPT + r"'\ud800'"),
        ({"part": {}}, "part.kind is required"),
        ({"parts": [1]}, "parts must be a list of objects, not [1]"),
        ({"parts": [{"kind": "a"}, {"kind": "c"}]}, "parts[1].kind must be one of a, b, not 'c'"),
        ({"beams": np.int64(2)}, "beams is not supported"),
    ],
    ids=ascii,
)
def test_refused(given, message):
    with pytest.raises(RequestError) as refusal:
        Body.read(given)
    assert str(refusal.value) == message
