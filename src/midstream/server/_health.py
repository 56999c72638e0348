"""Whether the store takes new streams."""

import asyncio
import logging
import secrets
from time import monotonic

from midstream.errors import InvalidStore, StoreUnavailable
from midstream.hub import Hub
from midstream.hub.interface import session_of
from midstream.stores.contract import Creation

logger = logging.getLogger("midstream.server")

PROBE_PREFIX = "midstream-health-"

_TIMEOUT = 3.0
# Anyone may ask, so a verdict is reused for this long.
_VALID_FOR = 0.25


class Health:
    """Creates a stream and deletes it: a locked or full store can still be read."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._stream_id = PROBE_PREFIX + secrets.token_hex(8)
        self._turn = asyncio.Lock()
        self._healthy = True
        self._valid_until = 0.0

    async def check(self) -> bool:
        async with self._turn:
            if monotonic() >= self._valid_until:
                self._healthy = await self._probe()
                self._valid_until = monotonic() + _VALID_FOR
            return self._healthy

    async def _probe(self) -> bool:
        try:
            async with asyncio.timeout(_TIMEOUT):
                store = (await session_of(self._hub)).store
                await store.create(Creation(self._stream_id, secrets.token_hex(8)))
                await store.delete(self._stream_id)
        except (StoreUnavailable, InvalidStore, TimeoutError) as error:
            if self._healthy:
                logger.error("The health check fails: %s", str(error) or "the store is silent")
            return False
        return True
