"""Group commit: one write to the store for all the streams that have something new."""

import asyncio
import logging
from collections.abc import Collection
from time import monotonic

from midstream.errors import StoreUnavailable
from midstream.hub._backlog import Backlog, WriteBatch
from midstream.hub._observer import Observer
from midstream.stores.contract import PartlyUnavailable, Store
from midstream.stores.limits import RETRY_DELAY

logger = logging.getLogger("midstream.hub")

# The least time between the commits of one stream that produces as fast as it can.
_RAPID = 0.001


class Committer:
    """Writes in turn for the appenders given to `enqueue`, with one batch in flight."""

    def __init__(self, store: Store, observer: Observer) -> None:
        self._store = store
        self._observer = observer
        self._due = asyncio.Event()
        self._awaited = asyncio.Event()
        self._backlog = Backlog(self._due.set)
        self.enqueue = self._backlog.add
        self._failing = False
        self._failing_until = 0.0  # while some streams wait to try again, others prove nothing

    def hurry(self) -> None:
        """Somebody waits for a commit, so the next one does not wait for more events."""
        self._awaited.set()

    async def run(self) -> None:
        backlog, started_at = self._backlog, 0.0
        while True:
            while backlog.is_empty:
                self._due.clear()
                await self._due.wait()
            self._awaited.clear()
            batch = backlog.take()
            previous, started_at, streams = started_at, batch.started_at, len(batch.writes)
            is_answered = not streams or await self._commit(batch)
            del batch  # it may hold much, and the next may be long in coming
            if not is_answered:
                await asyncio.sleep(RETRY_DELAY)
            # Under load, fewer and larger commits cost less. A lone event never waits here.
            elif streams > 1 or not backlog.is_empty:
                await self._gather(started_at + self._store.batch_window - monotonic())
            elif started_at - previous < 2 * _RAPID:
                await self._gather(_RAPID)

    async def _gather(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, self.hurry)
        await self._awaited.wait()
        timer.cancel()

    async def _commit(self, batch: WriteBatch) -> bool:
        failed: Collection[str] = ()
        try:
            refused = await self._store.write(batch.writes)
        except Exception as error:
            if not self._failing:
                unexpected = not isinstance(error, StoreUnavailable)
                logger.error("Writing to the store failed: %s", error, exc_info=unexpected)
            self._failing = True
            self._failing_until = monotonic() + 2 * RETRY_DELAY
            if not isinstance(error, PartlyUnavailable):
                for appender in batch.appenders:
                    appender.unanswered()
                return False
            failed, refused = error.failed, error.refused
        if self._failing and monotonic() > self._failing_until:
            self._failing = False
            logger.info("The store takes writes again")
        seconds = monotonic() - batch.started_at
        for appender in batch.settle(refused, failed):
            asyncio.get_running_loop().call_later(RETRY_DELAY, appender.unanswered)
        if batch.events:
            self._observer.committed(batch.events, batch.size, seconds)
        return True
