"""Reading the store so that a dead writer's stream is seen to end."""

import logging
from collections.abc import Sequence

from midstream.errors import StoreUnavailable
from midstream.hub._endings import TAIL_LOST, WRITER_LOST
from midstream.hub._observer import Observer
from midstream.sse.wire import label
from midstream.stores.contract import Page, Record, Store, Write

logger = logging.getLogger("midstream.hub")


class Log:
    """The store's pages, with lapsed leases turned into endings."""

    def __init__(self, store: Store, observer: Observer) -> None:
        self._store = store
        self._observer = observer
        self.closed = False

    async def read(self, wanted: Sequence[tuple[str, int]], max_bytes: int) -> list[Page | None]:
        """As `Store.read`. A record stays lapsed only while the store takes no writes."""
        if self.closed:
            raise StoreUnavailable("the hub was closed")
        pages = await self._store.read(wanted, max_bytes)
        # The ending is written, not inferred: a write that began in time may still be in flight.
        endings = [
            _ending(stream_id, page.record, seq)
            for (stream_id, seq), page in zip(wanted, pages, strict=True)
            if page is not None and page.record.lapsed
        ]
        if not endings:
            return pages
        try:
            refused = await self._store.write(endings)
        except StoreUnavailable:
            return pages
        for write in endings:
            if write.stream_id not in refused:
                logger.error("Stream %s failed. %s", label(write.stream_id), WRITER_LOST.message)
                self._observer.stream_ended(WRITER_LOST.state)
        return await self._store.read(wanted, max_bytes)


def _ending(stream_id: str, record: Record, seq: int) -> Write:
    # A reader ahead of the store saw events that were lost: the error must not take their ids.
    ending = TAIL_LOST if seq > record.next else WRITER_LOST
    return Write(stream_id, record.token, seq, None, ending, forced=True)
