"""What a wire format implements.

A format's `HttpCall` reads a body into a `GenerationRequest` (request.py), has the `ServedModel` (model.py) prepare it,
and writes the `Event`s that follow (events.py) as chunks or as one reply. Its `Framing` encodes streams and errors.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self

from tercel.core.output import Delta
from tercel.protocol.events import Event, Generation
from tercel.protocol.fields import Object
from tercel.protocol.model import ServedModel


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a call was refused or broke off."""

    status: int  # the HTTP status
    message: str
    code: str | None = None  # OpenAI's name for the cause, such as "context_length_exceeded"
    prompt_tokens: int | None = None  # of a request that does not fit the context
    limit: int | None = None  # the tokens that would have fitted

    @property
    def retryable(self) -> bool:
        return self.status == 503


class Framing(Protocol):
    """How a wire format encodes server-sent events and errors."""

    end_of_stream: bytes  # follows the last chunk, also after an error; may be empty

    def frame(self, chunk: Object) -> bytes:
        """A chunk as one server-sent event."""

    def error_body(self, failure: Failure) -> Object:
        """The reply to a call that failed before its stream began."""

    def error_chunk(self, failure: Failure) -> Object:
        """The last chunk of a stream that failed."""


class Call(ABC):
    """One call from a client: the requests to run, and the chunks that their deltas become."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.requests = generation.requests

    def push(self, deltas: Iterable[Delta]) -> list[Object]:
        """Take in the engine's deltas, and return the chunks to stream for them."""
        return self.write([self.generation.push(delta) for delta in deltas])

    @abstractmethod
    def write(self, events: list[Event]) -> list[Object]:
        """The chunks for these events. A call that does not stream returns none."""

    def last_chunks(self) -> list[Object]:
        """The chunks that follow the end of every sequence."""
        return []


class HttpCall(Call):
    """A call that the server has a route for."""

    framing: ClassVar[Framing]

    def __init__(self, generation: Generation, stream: bool) -> None:
        super().__init__(generation)
        self.stream = stream

    def keep_alive_chunks(self) -> list[Object]:
        """The chunks to send when the stream has been silent too long. If there are none, an empty event is sent."""
        return []

    def failure_chunks(self, failure: Failure) -> list[Object]:
        """The chunks that end a stream which failed after its headers."""
        return [self.framing.error_chunk(failure)]

    @classmethod
    @abstractmethod
    def read(cls, model: ServedModel, values: Object) -> Self:
        """The call that a body asks for. Raises `RequestError`."""

    @abstractmethod
    def result(self) -> Object | list[Object]:
        """The whole reply of a call that does not stream, once every sequence has ended."""
