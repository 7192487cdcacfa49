"""The first leg of a request whose worker only decodes: having a prefill worker compute the prompt."""

import contextlib
import logging

from tercel.core.errors import TercelError
from tercel.core.hand_off import HandOff
from tercel.core.request import Request
from tercel.fleet import upstream
from tercel.fleet.card import Card
from tercel.fleet.members import Fleet
from tercel.fleet.os_errors import OutOfFiles
from tercel.server.logs import without_client_text

logger = logging.getLogger("tercel")


async def prefill(
    fleet: Fleet, decoder: Card, request: Request, held: int, cleanup: contextlib.ExitStack
) -> HandOff | None:
    """Have a prefill worker compute the prompt, of which the decode worker's cache has `held` tokens.

    Returns None if that would gain nothing or fails. The decode worker then computes the prompt itself.
    Closing `cleanup` frees the pages that the prefill worker keeps for the decode worker.
    """
    request = upstream.renamed(request.for_prefill())
    layout = decoder.layout
    # The decode worker always computes the prompt's last token, whose logits it needs.
    if layout.keys.whole_pages(len(request.prompt) - 1, layout.page_size) * layout.page_size <= held:
        return None
    partners = {
        worker.url: (worker, card)
        for worker, card in fleet.ready(decoder.model)
        if card.role == "prefill" and card.pairing == decoder.pairing and card.room >= len(request.prompt)
    }
    caches = [cache for worker, _ in partners.values() for cache in worker.caches]
    if not caches:
        return None
    reservation = fleet.policy.reserve(request, caches)
    hand_off = None
    worker, card = partners[reservation.cache.url]
    cleanup.callback(worker.abort_soon, request.rid)
    try:
        stream = upstream.deltas(worker.http, card, reservation.cache.dp_rank, request)
        async with worker.guard(), contextlib.aclosing(stream):
            async for delta in stream:
                hand_off = delta.hand_off
                if hand_off:
                    reservation.check_overlap(delta)
    except OutOfFiles:
        raise
    except TercelError as error:
        reason = without_client_text(str(error))
        logger.warning("%s did not prefill a request, so its decode worker will: %s", worker.url, reason)
    finally:
        reservation.release()
    return hand_off
