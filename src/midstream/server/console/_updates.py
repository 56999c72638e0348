"""The event stream that the page follows: a stream's answer, resumable by the stream's seqs.

Each batch of events becomes one update, which has the id of its last event. The last update has an
`ending` and no id. Nothing is kept between connections: on a resume, whichever worker gets it folds
the earlier events again.
"""

import json
from dataclasses import replace

import msgspec

from midstream.errors import InvalidEventId
from midstream.formats import PLAIN, Audience
from midstream.hub import Hub, Reply
from midstream.hub.interface import COMPLETED, Failure, Stream, frames_reply
from midstream.server.console._events import adds_error
from midstream.server.console._fold import Fold
from midstream.server.console._listing import verdict_of
from midstream.sse import encode, event_id, parse_event_id
from midstream.stores.contract import Ending

# Without a cursor to set the pace, an update is of so many events.
_BATCH = 1000


def updates_reply(hub: Hub, stream: Stream, last_id: str, *, live: bool) -> Reply:
    """The updates after the one with `last_id`, or all. Raises one of `REFUSABLE`.

    Unless it is `live`, it stops at the events that there are now, and is no reader of the stream.
    """
    seq = stream.record.first
    if last_id:
        name, last = parse_event_id(last_id)
        seq = last + 1
        # A header cannot keep a leading space.
        if name.lstrip() != stream.id.lstrip() or seq > stream.record.next:
            raise InvalidEventId("the event id names no event of this stream")
    stream.check(seq)
    return frames_reply(
        lambda _: Updates(hub, stream, seq, live), stream.session.limits, Audience()
    )


def to_json(value: object) -> str:
    """An agent's text may hold half a character, which msgspec's own encoder refuses."""
    return json.dumps(msgspec.to_builtins(value))


class Updates:
    """A `FrameSource` of the updates from `seq` on."""

    format = PLAIN
    written_at = 0.0

    def __init__(self, hub: Hub, stream: Stream, seq: int, live: bool) -> None:
        self._hub = hub
        self._stream = stream
        self._cursor = stream.cursor(seq) if live else None
        self._fold = Fold()
        self._folded = stream.record.first
        self._began_at = self._sent = self._available = seq
        self._ended = False

    def interrupt(self) -> None:
        if self._cursor:
            self._cursor.interrupt()

    def close(self) -> None:
        if self._cursor:
            self._cursor.close()

    async def read(self) -> bytes | None:
        if self._ended:
            return None
        record = self._stream.record
        if self._sent < self._available:
            return await self._advance()
        if self._cursor:
            try:
                # Its bytes have no times, so the same events are taken from the store.
                if await self._cursor.read() is None:
                    return await self._last(COMPLETED)
            except Failure as failure:
                return await self._last(failure.ending)
            self._available = self._cursor.seq
        elif self._sent < record.next:
            self._available = min(self._sent + _BATCH, record.next)
        else:
            return await self._last(record.ending) if record.ending else None
        return await self._advance() if self._sent < self._available else b""

    async def _advance(self) -> bytes:
        await self._fold_again()
        start = self._sent
        # `resumableFetch` takes it for a loss if a resume does not begin with the very next id.
        stop = start + 1 if start and start == self._began_at else self._available
        times = []
        async for segment in self._stream.segments(start, stop):
            await self._fold.push(segment)
            times.append((round(segment.at, 3), segment.end - segment.seq))
        self._sent = self._folded = stop
        last_id = event_id(self._stream.id, stop - 1)
        return self._update(last_id, start=start, next=stop, times=times)

    async def _last(self, ending: Ending) -> bytes:
        self._ended = True
        await self._fold_again()
        self._fold.finish()
        status = await self._hub.status(self._stream.id)
        # A store that has lost events may not have the ending that readers get.
        status = replace(status, state=ending.state, error=ending.message or None)
        # Without its beginning, even a good answer looks damaged.
        verdict = verdict_of(status, None if self._stream.record.first else self._fold.fault)
        return self._update(None, ending=verdict, adds_error=adds_error(ending))

    async def _fold_again(self) -> None:
        """Catch up with what the page has from an earlier connection."""
        async for segment in self._stream.segments(self._folded, self._sent):
            await self._fold.push(segment)
            self._fold.take_parts()
        self._folded = self._sent

    def _update(self, id: str | None, **fields: object) -> bytes:
        fold = self._fold
        update = {
            "created_at": self._stream.record.created_at,
            "parts": fold.take_parts(),
            "facts": fold.facts(),
            "recognised": fold.recognised,
            "left_out": fold.left_out,
            "first_token_at": fold.first_token_at,
        }
        return encode(to_json(update | fields), id=id)
