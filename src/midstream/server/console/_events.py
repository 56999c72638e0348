"""A stream's events as they are: a page of them to list, or all of them as a file."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from msgspec import Struct

from midstream.formats import Audience
from midstream.formats.agents import AgentFormat
from midstream.hub import Reply, State
from midstream.hub.interface import Stream, format_in, frames_of
from midstream.sse import Decoder
from midstream.stores.contract import Ending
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


def adds_error(ending: Ending) -> bool:
    """Whether readers get an error event after those that are stored."""
    return ending.state is not State.COMPLETED and not ending.logged


async def raw_events(stream: Stream, start: int, stop: int) -> list[RawEvent]:
    """Those of the events from `start` up to `stop` that readers get, a closing error included."""
    record, ending = stream.record, stream.record.ending
    events = [
        _raw_event(seq, segment.at, frame)
        async for segment in stream.segments(max(start, record.first), min(stop, record.next))
        for seq, frame in enumerate(frames_of(segment), segment.seq)
    ]
    if ending and record.ended_at and adds_error(ending) and start <= record.next < stop:
        error = _error_event(stream, ending.type, ending.message)
        events.append(_raw_event(record.next, record.ended_at, memoryview(error)))
    return events


def recording(stream: Stream) -> Reply:
    """The stream as its readers get it, with an error if it has lost its beginning.

    That error comes first, since a model's clients stop at an end mark. An agent's read on, and
    its stream is known by its first event, so there the error comes last.
    """
    first = stream.record.first
    reply = stream.reply(first, Audience())
    if not first:
        return reply
    message = f"This recording lacks its beginning: events 0 to {first - 1} are no longer kept."
    error = _error_event(stream, "events_expired", message)
    is_agent = isinstance(format_in(stream.meta), AgentFormat)

    async def body() -> AsyncGenerator[bytes, None]:
        if not is_agent:
            yield error
        async with aclosing(reply.body):
            async for chunk in reply.body:
                yield chunk
        if is_agent:
            yield error

    return replace(reply, body=body())


def _error_event(stream: Stream, type: str, message: str) -> bytes:
    return format_in(stream.meta).error_event(type, message, None, Audience())


def _raw_event(seq: int, at: float, frame: memoryview) -> RawEvent:
    lines = frame[:-2]
    shown = bytes(lines[:_SHOWN_BYTES])
    # A very long name may leave no room for a line of data, and so no event.
    tail = b"\n\n" if b"\ndata:" in b"\n" + shown else b"\ndata:\n\n"
    (event,) = Decoder(errors="replace").push(shown + tail)
    return RawEvent(seq, at, event.event, event.data, len(lines) - len(shown))
