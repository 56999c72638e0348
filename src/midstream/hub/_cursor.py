"""A reader's place in a stream's log."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from weakref import WeakValueDictionary

from midstream.errors import EventsExpired, InvalidEventId, MidstreamError, StoreUnavailable
from midstream.formats import Format
from midstream.hub._endings import TAIL_LOST
from midstream.hub._head import Head, Place, decode_meta, format_in, numbering, unknown
from midstream.hub._tracker import Tracker
from midstream.sse.wire import END_MARK, label
from midstream.stores.contract import Ending, Page, Segment, State
from midstream.stores.limits import CHUNK_BYTES, RETRY_DELAY

# Frames of more than this are shared between readers, and go out in parts.
LARGE_BYTES = 4 * CHUNK_BYTES


class Failure(Exception):
    """A reader is at the end of a failed stream. `event_id` is for its error event."""

    def __init__(self, ending: Ending, event_id: str | None = None) -> None:
        super().__init__(ending.message)
        self.ending = ending
        self.event_id = event_id


def past_the_end(stream_id: str) -> InvalidEventId:
    return InvalidEventId(f"stream {label(stream_id)} has no event of that number")


def expired(stream_id: str, start: int, stop: int) -> EventsExpired:
    return EventsExpired(f"events {start} to {stop - 1} of stream {label(stream_id)} are gone")


class Cursor:
    """Reads on from `seq`: from the head while it keeps up, else from the store."""

    __slots__ = ("_head", "_large", "_on_close", "_replay", "_tracker", "place")

    def __init__(self, head: Head, seq: int, tracker: Tracker, on_close: Callable[[], None]):
        self.place = Place(head, seq)
        self._head = head
        self._tracker = tracker
        self._on_close: Callable[[], None] | None = on_close
        self._replay: _Replay | None = None
        self._large: _LargeEvent | None = None

    @property
    def seq(self) -> int:
        return self.place.seq

    @property
    def format(self) -> Format:
        return format_in(decode_meta(self._head.meta))

    @property
    def written_at(self) -> float:
        """When a commit may last have used the place's `write`."""
        return 0.0 if self.place.write is None else self._head.written_at

    def read(self) -> Awaitable[bytes | None]:
        """The next whole frames, `b""` for none yet, or `None` once the stream has completed.

        Raises `Failure` at the end of any other. After a read that was cancelled, the cursor is
        only good for closing, and a closed one must not be read.
        """
        self._large = None
        if (waiter := self.place.wait()) is None:
            return self._catch_up()
        self._replay = None
        return waiter

    def interrupt(self) -> None:
        """Make a `read` that is waiting for the writer return."""
        self.place.wake()

    def close(self) -> None:
        on_close, self._on_close = self._on_close, None
        if on_close is not None:
            self.place.leave()
            on_close()

    async def _catch_up(self) -> bytes | None:
        head = self._head
        if self.seq < head.next:
            return self._advance(head.recent(self.seq) or await self._fetch())
        outcome = head.outcome
        assert outcome is not None
        if isinstance(outcome, MidstreamError):
            raise copy.copy(outcome)  # each reader's traceback is its own
        if outcome.state is not State.COMPLETED:
            raise self._failure(outcome)
        if self.seq > head.next:
            raise past_the_end(head.stream_id)
        return None

    def _failure(self, ending: Ending) -> Failure:
        """An error gets a seq only where the store has the ending, or it could name two events."""
        head = self._head
        name, base = numbering(head.stream_id, decode_meta(head.meta))
        if ending.lapsed:
            return Failure(ending, f"{name}:{END_MARK}")
        return Failure(ending, f"{name}:{base + self.seq}" if self.seq == head.end_seq else None)

    def _advance(self, segments: Sequence[Segment]) -> bytes:
        first = segments[0]
        if first.seq > self.seq:
            raise expired(self._head.stream_id, self.seq, first.seq)
        data = first.data
        if first.seq < self.seq:
            data = data.split(b"\n\n", self.seq - first.seq)[-1]
        self.place.seq = first.end
        if len(segments) == 1 or len(data) > LARGE_BYTES:
            return data
        parts = [data]
        for segment in segments[1:]:
            if segment.seq != self.seq or len(segment.data) > LARGE_BYTES:
                break  # the next read reports the gap, or takes the large one as it is
            parts.append(segment.data)
            self.place.seq = segment.end
        return b"".join(parts)

    async def _fetch(self) -> Sequence[Segment]:
        head = self._head
        key = self._tracker, head.stream_id, head.created_at
        replay = self._replay = self._replay or _replays.setdefault(key, _Replay())
        replay.waiting += 1
        try:
            async with replay.turn:
                if not (segments := replay.recall(self.seq)):
                    replay.share(await self._read_store())
                    segments = replay.page_after(self.seq)
                self._large = replay.large.get(self.seq)
                return segments
        finally:
            replay.waiting -= 1
            if not replay.waiting:
                replay.forget()

    async def _read_store(self) -> Sequence[Segment]:
        head = self._head
        page = await self._page()
        if page is None or page.record.created_at != head.created_at:
            raise unknown(head.stream_id)
        if page.segments:
            return page.segments
        ending = page.record.ending
        if page.record.next <= self.seq or (ending and ending.message == TAIL_LOST.message):
            raise Failure(TAIL_LOST)
        raise expired(head.stream_id, self.seq, page.record.next)

    async def _page(self) -> Page | None:
        tracker = self._tracker
        deadline = monotonic() + tracker.lease
        while True:
            # A store that answers at once would otherwise let one replay hold the loop.
            await asyncio.sleep(0)
            try:
                (page,) = await tracker.read([(self._head.stream_id, self.seq)], CHUNK_BYTES)
            except StoreUnavailable:
                if tracker.closed or monotonic() > deadline:
                    raise
                await asyncio.sleep(RETRY_DELAY)
            else:
                return page


@dataclass
class _LargeEvent:
    """Lives for as long as a cursor's reader is taking it."""

    segment: Segment


class _Replay:
    """What the cursors that read one stream from the store share.

    They take turns, so that only one page is on its way. Those who waited for it use it too, and a
    large event is held once however many readers are stuck in it.
    """

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.waiting = 0
        self.large: WeakValueDictionary[int, _LargeEvent] = WeakValueDictionary()
        self._page: list[Segment] = []
        self._large_in_page: _LargeEvent | None = None

    def recall(self, seq: int) -> Sequence[Segment]:
        if (event := self.large.get(seq)) is not None:
            return [event.segment]
        return self.page_after(seq) if self._page and self._page[0].seq <= seq else []

    def page_after(self, seq: int) -> Sequence[Segment]:
        return [segment for segment in self._page if segment.end > seq]

    def share(self, segments: Sequence[Segment]) -> None:
        """Keep a page, with a large event alone in its segment and held once."""
        *self._page, last = segments
        # A large event fills both its segment and its page, so it is the last of each.
        if len(last.data) > LARGE_BYTES:
            seq, data = last.end - 1, last.data
            start = data.rfind(b"\n\n", 0, -2) + 2 if last.seq < seq else 0
            if start:
                self._page.append(Segment(last.seq, seq, data[:start], last.at))
            alone = _LargeEvent(Segment(seq, last.end, data[start:], last.at))
            self._large_in_page = self.large.setdefault(seq, alone)
            last = self._large_in_page.segment
        self._page.append(last)

    def forget(self) -> None:
        self._page, self._large_in_page = [], None


_replays: WeakValueDictionary[object, _Replay] = WeakValueDictionary()
