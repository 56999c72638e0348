"""Reading stored events with their times, without counting as a reader."""

from msgspec import Struct

from midstream.hub.interface import Stream
from midstream.sse import Decoder
from midstream.stores.limits import KIB

# So that a page of events stays small, however large they are.
_SHOWN_BYTES = 4 * KIB


class RawEvent(Struct, frozen=True):
    """An event as the page lists it. `omitted` bytes of its frame come after `data`."""

    seq: int
    at: float
    event: str | None
    data: str
    omitted: int


async def raw_events(stream: Stream, start: int, stop: int) -> list[RawEvent]:
    """Those of the events from `start` up to `stop` that the stream has."""
    start, stop = max(start, stream.record.first), min(stop, stream.record.next)
    return [
        _raw_event(seq, segment.at, frame)
        async for segment in stream.segments(start, stop)
        for seq, frame in enumerate(segment.data.split(b"\n\n")[:-1], segment.seq)
    ]


def _raw_event(seq: int, at: float, frame: bytes) -> RawEvent:
    shown = frame[:_SHOWN_BYTES]
    # A very long name may leave no room for a line of data, and so no event.
    tail = b"\n\n" if b"\ndata:" in b"\n" + shown else b"\ndata:\n\n"
    (event,) = Decoder(errors="replace").push(shown + tail)
    return RawEvent(seq, at, event.event, event.data, len(frame) - len(shown))
