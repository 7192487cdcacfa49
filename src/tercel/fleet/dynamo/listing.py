"""Whether Dynamo's discovery lists this worker, and so sends it requests."""

import asyncio
import logging

from dynamo.runtime import Endpoint

from tercel.server.engine_client import EngineClient

logger = logging.getLogger("tercel")

_HEALTH_POLL_SECONDS = 1


class Listing:
    """Withdraws an endpoint from discovery, and lists it again. Use it only once serving has listed the endpoint.

    It tracks whether the endpoint is listed, because Dynamo fails to withdraw one that is not.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._is_listed = True
        self._is_ended = False
        self._lock = asyncio.Lock()

    async def follow_health(self, engine_client: EngineClient) -> None:
        """Keep new requests away from a stalled engine, long before --watchdog-timeout gives it up."""
        while engine_client.refusal is None:
            is_healthy = engine_client.healthy
            if await self._set_listed(is_healthy):
                if is_healthy:
                    logger.info("The engine answers again")
                else:
                    logger.warning("The engine is not answering, so this worker gets no requests")
            await asyncio.sleep(_HEALTH_POLL_SECONDS)

    async def end(self) -> None:
        """Leave for good, before a drain."""
        self._is_ended = True
        await self._set_listed(False)

    async def _set_listed(self, is_wanted: bool) -> bool:
        """List or withdraw the endpoint. Returns whether that changed anything."""
        async with self._lock:
            if is_wanted == self._is_listed or (is_wanted and self._is_ended):
                return False
            try:
                if is_wanted:
                    await self._endpoint.register_endpoint_instance()
                else:
                    await self._endpoint.unregister_endpoint_instance()
            except Exception as error:  # Dynamo's bindings raise nothing narrower
                logger.warning("Cannot reach Dynamo's discovery: %s", error)
                return False
            self._is_listed = is_wanted
            return True
