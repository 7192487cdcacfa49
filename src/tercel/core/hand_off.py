"""What a prefill worker gives a decode worker, by way of a router, so that the decode worker can fetch KV."""

import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass, field

from tercel.core.errors import RequestError

TRANSFER_VERSION = 2  # of the bytes that travel; raise it when they change

Pairing = dict[str, str]  # what two workers must have in common for the pages of one to serve the other


@dataclass(slots=True)
class HandOff:
    host: str
    port: int
    secret: str = field(repr=False)
    pages: int  # the prompt's leading pages, all whole
    pairing: Pairing

    def __post_init__(self) -> None:
        if not (is_host_address(self.host) and 0 < self.port < 2**16):
            raise RequestError("the hand-off must name an IP address and a port")
        if not 0 < self.pages < 2**31:
            raise RequestError("the hand-off's pages must be from 1 to 2^31 - 1")


def is_host_address(text: str) -> bool:
    """Whether the text is an IP address that a peer can connect to: not a name, and not a wildcard."""
    try:
        return not ipaddress.ip_address(text).is_unspecified and "%" not in text
    except ValueError:
        return False


def pairing_conflict(prefill: Mapping[str, object], decode: Mapping[str, object]) -> str | None:
    """Why a prefill and a decode worker with these pairings must not pair, or None if they may."""
    differences = [
        f"{name:.40} ({prefill.get(name)!s:.40} and {decode.get(name)!s:.40})"
        for name in sorted(prefill.keys() | decode.keys())
        if prefill.get(name) != decode.get(name)
    ]
    return f"the prefill and decode workers differ in {', '.join(differences[:8])}" if differences else None
