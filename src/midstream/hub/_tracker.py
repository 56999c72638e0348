"""Keeps this loop's heads up to date with what other processes do to their streams.

A hint from the store marks a head as stale, and one task reads all stale ones in a batch. Hints may
be lost and nothing announces a writer's death, so the session also has every head that is written
elsewhere looked at a few times per lease.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from midstream.errors import StoreUnavailable
from midstream.hub._endings import ending_of_lapsed
from midstream.hub._head import Head, unknown
from midstream.hub._observer import Observer
from midstream.sse.wire import label
from midstream.stores.contract import Page, PartlyUnavailable, Record, State, Store, Write
from midstream.stores.limits import CHUNK_BYTES, RETRY_DELAY

logger = logging.getLogger("midstream.hub")

_STREAMS_PER_READ = 250


class Tracker:
    """Holds one head per running stream that is written or read here."""

    def __init__(self, store: Store, lease: float, observer: Observer) -> None:
        self.lease = lease
        self.closed = False
        self._store = store
        self._observer = observer
        self._heads: dict[str, Head] = {}
        # The heads that are written elsewhere, and when the store last vouched for each.
        self._remote: dict[Head, float] = {}
        self._stale: dict[Head, None] = {}
        self._due = asyncio.Event()

    async def read(self, wanted: Sequence[tuple[str, int]], max_bytes: int) -> list[Page | None]:
        """As `Log.read`, but it ends the streams whose lease has run out, if the store lets it."""
        if self.closed:
            raise StoreUnavailable("the hub was closed")
        pages = await self._store.read(wanted, max_bytes)
        # The ending is written, not inferred: a write that began in time may still be in flight.
        endings = [
            Write(stream_id, page.record.token, seq, None, ending_of_lapsed(page.record, seq), True)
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
            if write.ending and write.stream_id not in refused:
                logger.error("Stream %s failed. %s", label(write.stream_id), write.ending.message)
                self._observer.stream_ended(State.FAILED)
        return await self._store.read(wanted, max_bytes)

    def head_to_write(self, stream_id: str, record: Record) -> Head:
        head = self._heads.get(stream_id)
        if head is None or head.created_at != record.created_at:
            return self._add(stream_id, record)
        self._unwatch(head)
        return head

    def head_to_read(self, stream_id: str, record: Record) -> Head:
        head = self._heads.get(stream_id)
        if head is not None and head.created_at == record.created_at:
            head.absorb(Page(record, ()))
        elif record.ending is not None:
            head = Head(stream_id, record)
        elif head is not None and (head not in self._remote or record.created_at < head.created_at):
            # The id has gone to a new stream since `record` was read.
            head = Head(stream_id, record)
            head.close(unknown(stream_id))
        else:
            head = self._add(stream_id, record)
            self._remote[head] = monotonic()
            self._store.watch(stream_id)
        return head

    def release(self, head: Head) -> None:
        """A reader has left `head`."""
        if not head.places and head in self._remote:
            head.close(unknown(head.stream_id))

    def notice(self, stream_id: str) -> None:
        """The stream may have changed."""
        if (head := self._heads.get(stream_id)) is not None:
            self._stale[head] = None
            self._due.set()

    def notice_all(self) -> None:
        for head in self._remote:
            self.notice(head.stream_id)

    async def refresh(self, stream_id: str) -> None:
        """This loop has changed the stream, of which the store gives no hint."""
        if (head := self._heads.get(stream_id)) is not None:
            self.notice(stream_id)
            with suppress(StoreUnavailable):
                await self._refresh([head])

    def cut_off(self) -> None:
        """Let go of the readers of remote streams, who can resume elsewhere."""
        for head in list(self._remote):
            head.close(StoreUnavailable("the hub was closed"))

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            stale = [head for head in self._stale if head.outcome is None]
            self._stale.clear()
            for start in range(0, len(stale), _STREAMS_PER_READ):
                try:
                    await self._refresh(stale[start : start + _STREAMS_PER_READ])
                except Exception as error:
                    if not isinstance(error, StoreUnavailable):
                        logger.exception("Reading the store failed")
                    for head in stale[start:]:
                        self._unconfirmed(head, str(error))
                        self.notice(head.stream_id)
                    await asyncio.sleep(RETRY_DELAY)
                    break

    async def _refresh(self, heads: list[Head]) -> None:
        try:
            pages = await self.read([(head.stream_id, head.next) for head in heads], CHUNK_BYTES)
        except PartlyUnavailable as error:
            for head in heads:
                if head.stream_id in error.failed:
                    self._unconfirmed(head, str(error))
                    asyncio.get_running_loop().call_later(RETRY_DELAY, self.notice, head.stream_id)
            await self._refresh([head for head in heads if head.stream_id not in error.failed])
            return
        now = monotonic()
        for head, page in zip(heads, pages, strict=True):
            head.absorb(page)
            if page is not None and page.record.lapsed:
                reason = "the stream's writer is gone, and the store takes no writes"
                self._unconfirmed(head, reason)
            elif head in self._remote:
                self._remote[head] = now

    def _unconfirmed(self, head: Head, reason: str) -> None:
        if head in self._remote and monotonic() - self._remote[head] > self.lease:
            head.close(StoreUnavailable(reason))

    def _add(self, stream_id: str, record: Record) -> Head:
        if (earlier := self._heads.get(stream_id)) is not None:
            earlier.close(unknown(stream_id))
        head = self._heads[stream_id] = Head(stream_id, record)
        head.on_close.append(lambda: self._remove(head))
        return head

    def _remove(self, head: Head) -> None:
        del self._heads[head.stream_id]
        self._unwatch(head)

    def _unwatch(self, head: Head) -> None:
        if self._remote.pop(head, None) is not None:
            self._store.unwatch(head.stream_id)
