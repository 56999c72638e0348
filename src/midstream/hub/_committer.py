"""Group commit: one write to the store for all the streams that have something new."""

import asyncio
import logging
from collections.abc import Collection, Sequence
from time import monotonic

from midstream.errors import StoreUnavailable
from midstream.hub._appender import Appender
from midstream.hub._observer import Observer
from midstream.stores.contract import PartlyUnavailable, Store, Write
from midstream.stores.limits import MIB, RETRY_DELAY

logger = logging.getLogger("midstream.hub")

# The rest waits for the next batch, so that no single commit holds the store for long.
_BATCH_BYTES = 4 * MIB
_BATCH_STREAMS = 1000

# The least time between the commits of one stream that produces as fast as it can.
_RAPID = 0.001


class Committer:
    """Writes for its appenders in turn, with one batch in flight."""

    def __init__(self, store: Store, observer: Observer) -> None:
        self._store = store
        self._observer = observer
        self._queue: dict[Appender, None] = {}
        self._due = asyncio.Event()
        self._awaited = asyncio.Event()
        self._failing = False
        self._failing_until = 0.0  # while some streams wait to try again, others prove nothing

    def enqueue(self, appender: Appender) -> None:
        if not self._queue:
            self._due.set()
        self._queue[appender] = None

    def hurry(self) -> None:
        """Somebody waits for a commit, so the next one does not wait for more events."""
        self._awaited.set()

    async def run(self) -> None:
        started_at = 0.0
        while True:
            while not self._queue:
                self._due.clear()
                await self._due.wait()
            previous, started_at = started_at, monotonic()
            self._awaited.clear()
            appenders, writes = self._take_batch()
            if not await self._commit(appenders, writes, started_at):
                await asyncio.sleep(RETRY_DELAY)
            # Under load, fewer and larger commits cost less. A lone event never waits here.
            elif len(writes) > 1 or self._queue:
                await self._gather(started_at + self._store.batch_window - monotonic())
            elif started_at - previous < 2 * _RAPID:
                await self._gather(_RAPID)

    async def _gather(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, self.hurry)
        await self._awaited.wait()
        timer.cancel()

    def _take_batch(self) -> tuple[list[Appender], list[Write]]:
        queued = list(self._queue)
        self._queue.clear()
        appenders: list[Appender] = []
        writes: list[Write] = []
        size = 0
        for appender in queued:
            if appender.head.outcome is not None:
                continue
            if size >= _BATCH_BYTES or len(writes) >= _BATCH_STREAMS:
                self._queue[appender] = None
                continue
            write = appender.take()
            if write.segment is not None:
                size += len(write.segment.data)
            appenders.append(appender)
            writes.append(write)
        return appenders, writes

    async def _commit(
        self, appenders: Sequence[Appender], writes: Sequence[Write], started_at: float
    ) -> bool:
        if not writes:
            return True
        failed: Collection[str] = ()
        try:
            refused = await self._store.write(writes)
        except Exception as error:
            if not self._failing:
                unexpected = not isinstance(error, StoreUnavailable)
                logger.error("Writing to the store failed: %s", error, exc_info=unexpected)
            self._failing = True
            self._failing_until = monotonic() + 2 * RETRY_DELAY
            if not isinstance(error, PartlyUnavailable):
                for appender in appenders:
                    appender.unanswered()
                return False
            failed, refused = error.failed, error.refused
        if self._failing and monotonic() > self._failing_until:
            self._failing = False
            logger.info("The store takes writes again")
        seconds = monotonic() - started_at
        events = size = 0
        for appender, write in zip(appenders, writes, strict=True):
            if failed and write.stream_id in failed:
                asyncio.get_running_loop().call_later(RETRY_DELAY, appender.unanswered)
                continue
            if refused and write.stream_id in refused:
                appender.refused(write, refused[write.stream_id], started_at)
                continue
            appender.applied(write, started_at)
            if (segment := write.segment) is not None:
                events += segment.end - segment.seq
                size += len(segment.data)
        if events:
            self._observer.committed(events, size, seconds)
        return True
