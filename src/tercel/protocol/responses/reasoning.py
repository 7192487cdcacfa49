"""Carries reasoning in `encrypted_content`, the only part of a reasoning item that some clients send back.

The reasoning is only base64-encoded, not encrypted, because the client was shown the same text.
"""

import base64

_PREFIX = "tercel-1:"  # clients store it in their sessions, so it has a version


def pack_reasoning(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """The reasoning, or an empty string if another server packed it."""
    if not packed.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""
