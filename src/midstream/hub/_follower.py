"""Keeps this loop's feeds up to date with what other processes do to their streams."""

import asyncio
import logging
from contextlib import suppress
from time import monotonic

from midstream.errors import StoreUnavailable
from midstream.hub._feed import Feed, unknown
from midstream.hub._log import Log
from midstream.stores.contract import Page, PartlyUnavailable, Record, Store
from midstream.stores.limits import CHUNK_BYTES, RETRY_DELAY, Limits

logger = logging.getLogger("midstream.hub")

_STREAMS_PER_READ = 250


class Follower:
    """Holds one feed per running stream that is written or read here, and one read in flight."""

    def __init__(self, store: Store, log: Log, limits: Limits) -> None:
        self._store = store
        self._log = log
        self._limits = limits
        self._feeds: dict[str, Feed] = {}
        # The feeds that are written elsewhere, and when the store last vouched for each.
        self._remote: dict[Feed, float] = {}
        self._stale: dict[Feed, None] = {}
        self._due = asyncio.Event()

    def feed_to_write(self, stream_id: str, record: Record) -> Feed:
        feed = self._feeds.get(stream_id)
        if feed is None or feed.token != record.token:
            return self._add(stream_id, record)
        self._unwatch(feed)
        return feed

    def feed_to_read(self, stream_id: str, record: Record) -> Feed:
        feed = self._feeds.get(stream_id)
        if feed is not None and feed.token == record.token:
            feed.absorb(Page(record, ()))
        elif record.ending is not None:
            feed = Feed(stream_id, record)
        elif feed is not None and (feed not in self._remote or record.created_at < feed.created_at):
            # The id has gone to a new stream since `record` was read.
            feed = Feed(stream_id, record)
            feed.close(unknown(stream_id))
        else:
            feed = self._add(stream_id, record)
            self._remote[feed] = monotonic()
            self._store.watch(stream_id)
        return feed

    def release(self, feed: Feed) -> None:
        """A reader has left `feed`."""
        if not feed.cursors and feed in self._remote:
            feed.close(unknown(feed.stream_id))

    def notice(self, stream_id: str) -> None:
        """The stream may have changed."""
        if (feed := self._feeds.get(stream_id)) is not None:
            self._stale[feed] = None
            self._due.set()

    async def refresh(self, stream_id: str) -> None:
        """This loop has changed the stream, of which the store gives no hint."""
        if (feed := self._feeds.get(stream_id)) is not None:
            self.notice(stream_id)
            with suppress(StoreUnavailable):
                await self._refresh([feed])

    def notice_all(self) -> None:
        """Look at every remote stream: nothing announces a writer's death, and hints get lost."""
        for feed in self._remote:
            self.notice(feed.stream_id)

    def cut_off(self) -> None:
        """Let go of the readers of remote streams, who can resume elsewhere."""
        for feed in list(self._remote):
            feed.close(StoreUnavailable("the hub was closed"))

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            stale = [feed for feed in self._stale if feed.outcome is None]
            self._stale.clear()
            for start in range(0, len(stale), _STREAMS_PER_READ):
                try:
                    await self._refresh(stale[start : start + _STREAMS_PER_READ])
                except Exception as error:
                    if not isinstance(error, StoreUnavailable):
                        logger.exception("Reading the store failed")
                    for feed in stale[start:]:
                        self._unconfirmed(feed, str(error))
                        self.notice(feed.stream_id)
                    await asyncio.sleep(RETRY_DELAY)
                    break

    async def _refresh(self, feeds: list[Feed]) -> None:
        wanted = [(feed.stream_id, feed.head) for feed in feeds]
        try:
            pages = await self._log.read(wanted, CHUNK_BYTES)
        except PartlyUnavailable as error:
            for feed in feeds:
                if feed.stream_id in error.failed:
                    self._unconfirmed(feed, str(error))
                    asyncio.get_running_loop().call_later(RETRY_DELAY, self.notice, feed.stream_id)
            await self._refresh([feed for feed in feeds if feed.stream_id not in error.failed])
            return
        now = monotonic()
        for feed, page in zip(feeds, pages, strict=True):
            feed.absorb(page)
            if page is not None and page.record.lapsed:
                self._unconfirmed(
                    feed, "the stream's writer is gone, and the store takes no writes"
                )
            elif feed in self._remote:
                self._remote[feed] = now

    def _unconfirmed(self, feed: Feed, reason: str) -> None:
        if feed in self._remote and monotonic() - self._remote[feed] > self._limits.lease:
            feed.close(StoreUnavailable(reason))

    def _add(self, stream_id: str, record: Record) -> Feed:
        if (earlier := self._feeds.get(stream_id)) is not None:
            earlier.close(unknown(stream_id))
        feed = self._feeds[stream_id] = Feed(stream_id, record)
        feed.on_close.append(lambda: self._remove(feed))
        return feed

    def _remove(self, feed: Feed) -> None:
        del self._feeds[feed.stream_id]
        self._unwatch(feed)

    def _unwatch(self, feed: Feed) -> None:
        if self._remote.pop(feed, None) is not None:
            self._store.unwatch(feed.stream_id)
