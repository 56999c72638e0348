"""Reading stored events with their times, without counting as a reader."""

import asyncio
from collections.abc import AsyncIterator

from msgspec import Struct

from midstream.errors import EventsExpired
from midstream.hub._feed import unknown
from midstream.hub._session import Session
from midstream.sse import Decoder
from midstream.stores.contract import Record, Segment
from midstream.stores.limits import CHUNK_BYTES, KIB

# So that a page of events stays small, however large they are.
_SHOWN_BYTES = 4 * KIB


class RawEvent(Struct, frozen=True):
    """An event as the page lists it. `omitted` bytes of its frame come after `data`."""

    seq: int
    at: float
    event: str | None
    data: str
    omitted: int


class History:
    """The committed part of one stream."""

    def __init__(self, session: Session, stream_id: str, record: Record) -> None:
        self.session = session
        self.stream_id = stream_id
        self.record = record

    async def segments(self, start: int, stop: int) -> AsyncIterator[Segment]:
        """The events from seq `start` up to `stop`. Raises `UnknownStream` or `EventsExpired`."""
        while start < stop:
            await asyncio.sleep(0)  # the memory store answers without giving way
            (page,) = await self.session.log.read([(self.stream_id, start)], CHUNK_BYTES)
            if page is None or page.record.token != self.record.token:
                raise unknown(self.stream_id)
            if not page.segments or page.segments[0].seq > start:
                raise EventsExpired(f"event {start} is gone")
            for segment in page.segments:
                if segment.seq <= start < stop:
                    yield _slice(segment, start, min(stop, segment.end))
                    start = segment.end

    async def raw_events(self, start: int, stop: int) -> list[RawEvent]:
        """Those of the events from `start` up to `stop` that the stream has."""
        start, stop = max(start, self.record.first), min(stop, self.record.next)
        return [
            _raw_event(seq, segment.at, frame)
            async for segment in self.segments(start, stop)
            for seq, frame in enumerate(_frames(segment), segment.seq)
        ]


def _frames(segment: Segment) -> list[bytes]:
    return segment.data.split(b"\n\n")[:-1]


def _slice(segment: Segment, start: int, stop: int) -> Segment:
    if (start, stop) == (segment.seq, segment.end):
        return segment
    frames = _frames(segment)[start - segment.seq : stop - segment.seq]
    return Segment(start, stop, b"\n\n".join([*frames, b""]), segment.at)


def _raw_event(seq: int, at: float, frame: bytes) -> RawEvent:
    shown = frame[:_SHOWN_BYTES]
    # A very long name may leave no room for a line of data, and so no event.
    tail = b"\n\n" if b"\ndata:" in shown else b"\ndata:\n\n"
    (event,) = Decoder(errors="replace").push(shown + tail)
    return RawEvent(seq, at, event.event, event.data, len(frame) - len(shown))
