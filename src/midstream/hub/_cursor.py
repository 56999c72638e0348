"""A reader's place in a stream's log."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic

from midstream.errors import (
    EventsExpired,
    InvalidEventId,
    MidstreamError,
    StoreUnavailable,
)
from midstream.hub._endings import TAIL_LOST
from midstream.hub._feed import Feed, unknown
from midstream.hub._log import Log
from midstream.sse.wire import label
from midstream.stores.contract import Ending, Page, Record, Segment, State
from midstream.stores.limits import CHUNK_BYTES, RETRY_DELAY


class Failure(Exception):
    """A cursor is at the end of a failed stream. `seq` is `None` unless the store has it there."""

    def __init__(self, ending: Ending, seq: int | None) -> None:
        super().__init__(ending.message)
        self.ending = ending
        self.seq = seq


def end_of(record: Record) -> int:
    """The seq after a stream's last event, where the error of a failed stream counts as one."""
    failed = record.ending is not None and record.ending.state is not State.COMPLETED
    return record.next + failed


def check_position(stream_id: str, record: Record, seq: int, *, ahead: bool = False) -> None:
    """Raise unless reading can begin at `seq`. With `ahead`, a running stream may yet reach it."""
    if seq < 0 or (seq > end_of(record) and not (ahead and record.ending is None)):
        raise _past_the_end(stream_id)
    if seq < record.first:
        raise _expired(stream_id, seq, record.first)


def _past_the_end(stream_id: str) -> InvalidEventId:
    return InvalidEventId(f"stream {label(stream_id)} has no event of that number")


def _expired(stream_id: str, start: int, stop: int) -> EventsExpired:
    return EventsExpired(f"events {start} to {stop - 1} of stream {label(stream_id)} are gone")


class Cursor:
    """Reads on from `seq`: from the feed while it keeps up, else from the store."""

    __slots__ = ("_feed", "_log", "_loop", "_on_close", "_patience", "seq")

    def __init__(
        self, feed: Feed, seq: int, log: Log, patience: float, on_close: Callable[[], None]
    ) -> None:
        self.seq = seq
        self._feed = feed
        self._log = log
        self._patience = patience
        self._on_close: Callable[[], None] | None = on_close
        self._loop = asyncio.get_running_loop()
        feed.cursors += 1

    def read(self) -> Awaitable[bytes | None]:
        """The next whole frames, `b""` for none yet, or `None` once the stream has completed.

        After a read that was cancelled, the cursor is only good for closing.
        """
        feed = self._feed
        if self.seq < feed.head or feed.outcome is not None:
            return self._catch_up()
        waiter = feed.waiters[self] = self._loop.create_future()
        return waiter

    async def _catch_up(self) -> bytes | None:
        feed = self._feed
        if self.seq < feed.head:
            return self._advance(feed.recent(self.seq) or await self._fetch())
        outcome = feed.outcome
        assert outcome is not None
        if isinstance(outcome, MidstreamError):
            raise copy.copy(outcome)  # each reader's traceback is its own
        if outcome.state is State.COMPLETED:
            if self.seq > feed.head:
                raise _past_the_end(feed.stream_id)
            return None
        raise Failure(outcome, self.seq if self.seq == feed.end_seq else None)

    def interrupt(self) -> None:
        """Make a `read` that is waiting for the writer return."""
        waiter = self._feed.waiters.pop(self, None)
        if waiter is not None and not waiter.done():
            waiter.set_result(b"")

    def close(self) -> None:
        on_close, self._on_close = self._on_close, None
        if on_close is not None:
            self.interrupt()
            self._feed.cursors -= 1
            on_close()

    def _advance(self, segments: Sequence[Segment]) -> bytes:
        first = segments[0]
        if first.seq > self.seq:
            raise _expired(self._feed.stream_id, self.seq, first.seq)
        data = first.data
        if first.seq < self.seq:
            data = data.split(b"\n\n", self.seq - first.seq)[-1]
        self.seq = end = first.end
        if len(segments) == 1:
            return data
        parts = [data]
        for segment in segments[1:]:
            if segment.seq != end:
                break  # the next read reports the gap
            parts.append(segment.data)
            end = segment.end
        self.seq = end
        return b"".join(parts)

    async def _fetch(self) -> Sequence[Segment]:
        feed = self._feed
        page = await self._page()
        if page is None or page.record.token != feed.token:
            raise unknown(feed.stream_id)
        if page.segments:
            return page.segments
        if page.record.next <= self.seq or page.record.ending == TAIL_LOST:
            raise Failure(TAIL_LOST, None)
        raise _expired(feed.stream_id, self.seq, page.record.next)

    async def _page(self) -> Page | None:
        deadline = monotonic() + self._patience
        while True:
            # A store that answers at once would otherwise let one replay hold the loop.
            await asyncio.sleep(0)
            try:
                (page,) = await self._log.read([(self._feed.stream_id, self.seq)], CHUNK_BYTES)
            except StoreUnavailable:
                if self._log.closed or monotonic() > deadline:
                    raise
                await asyncio.sleep(RETRY_DELAY)
            else:
                return page
