"""From the bytes of a body to its JSON object."""

import msgspec

from tercel.core.errors import RequestError
from tercel.protocol.fields import Object, read_object

# An object or list takes only 3 bytes to send, but 70 to hold and microseconds to check. An agent's history of a
# million tokens stays within this limit.
MAX_CONTAINERS = 2**17
MAX_KEYS = 2**18  # each key of a large object takes most of a microsecond to parse, with the GIL held
_SLICE_BYTES = 64 << 10


def decode_body(body: bytes | bytearray) -> Object:
    """Parse a body as a JSON object. Raises `RequestError` if it is not one, or has too many containers or keys."""
    for marks, name, limit in ((b"[{", "objects and lists", MAX_CONTAINERS), (b":", "keys", MAX_KEYS)):
        if _count(body, marks) > limit and (count := count_outside_strings(body, marks)) > limit:
            raise RequestError(f"the body has {count} {name}; the limit is {limit}")
    try:
        return read_object("the body", msgspec.json.decode(body.decode("utf-8-sig")))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"the body is not valid JSON in UTF-8: {error}") from None
    except RecursionError:
        raise RequestError("the body is nested too deeply") from None


def count_outside_strings(text: bytes | bytearray, marks: bytes) -> int:
    """Count these punctuation marks in JSON text, without building its values."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    count = 0
    quotes = 0
    for start in range(0, len(unescaped), _SLICE_BYTES):
        parts = unescaped[start : start + _SLICE_BYTES].split(b'"')
        count += _count(b"".join(parts[quotes % 2 :: 2]), marks)
        quotes += len(parts) - 1
    return count


def _count(text: bytes | bytearray, marks: bytes) -> int:
    return sum(map(text.count, marks))
