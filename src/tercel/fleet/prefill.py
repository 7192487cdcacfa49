"""The first leg of a request whose worker only decodes: having a prefill worker compute the prompt."""

import contextlib
import logging

from tercel.core.errors import TercelError
from tercel.core.hand_off import HandOff
from tercel.core.request import Request
from tercel.fleet import upstream
from tercel.fleet.card import Card
from tercel.fleet.members import Fleet

logger = logging.getLogger("tercel")


async def prefill(fleet: Fleet, decoder: Card, request: Request, held: int) -> HandOff | None:
    """None leaves the prompt to the decode worker, whose cache is known to have `held` tokens of it."""
    request = request.for_prefill()
    layout = decoder.layout
    if layout.keys.whole_pages(len(request.prompt) - 1, layout.page_size) * layout.page_size <= held:
        return None
    partners = {
        worker.url: (worker, card)
        for worker, card in fleet.ready(decoder.model)
        if card.role == "prefill" and card.pairing == decoder.pairing and card.room >= len(request.prompt)
    }
    if not (ranks := [rank for worker, _ in partners.values() for rank in worker.ranks]):
        return None
    booking = fleet.policy.book(request, ranks)
    hand_off = None
    worker, card = partners[booking.rank.url]
    try:
        stream = upstream.deltas(worker.http, card, booking.rank.number, request)
        async with worker.guard(), contextlib.aclosing(stream):
            async for delta in stream:
                if hand_off := delta.hand_off:
                    booking.rank.mirror.check(booking.overlap, delta.cached_tokens)
    except TercelError as error:
        logger.warning("%s did not prefill a request, so its decode worker will: %s", worker.url, error)
    finally:
        booking.release()
    return hand_off
