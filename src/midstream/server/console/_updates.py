"""The event stream that the page follows: a stream's answer, resumable by the stream's own ids."""

import json

import msgspec

from midstream.formats import PLAIN, Audience
from midstream.hub import Reply
from midstream.hub.interface import (
    COMPLETED,
    Failure,
    Stream,
    frames_reply,
)
from midstream.server.console._fold import Fold
from midstream.sse import encode, event_id
from midstream.stores.contract import Ending


def updates_reply(stream: Stream, seq: int) -> Reply:
    """The updates for the events from `seq` on. Raises one of `REFUSABLE`."""
    stream.check(seq)
    return frames_reply(lambda _: Updates(stream, seq), stream.session.limits, Audience())


class Updates:
    """A reader of the stream that turns each batch of events into one update.

    An update has the id of its last event. The last update has an `ending` and no id. Nothing is
    kept between connections: on a resume, whichever worker gets it folds the earlier events again.
    """

    format = PLAIN
    written_at = 0.0

    def __init__(self, stream: Stream, seq: int) -> None:
        self._stream = stream
        self._cursor = stream.cursor(seq)
        self._fold = Fold()
        self._folded = stream.record.first
        self._ended = False
        self.interrupt = self._cursor.interrupt
        self.close = self._cursor.close

    async def read(self) -> bytes | None:
        if self._ended:
            return None
        start = self._cursor.seq
        if self._folded < start:
            async for segment in self._stream.segments(self._folded, start):
                self._fold.push(segment)
                self._fold.take_parts()  # the page has them
            self._folded = start
        try:
            frames = await self._cursor.read()
        except Failure as failure:
            return self._last(failure.ending)
        if frames is None:
            return self._last(COMPLETED)
        return frames and await self._advance(start, self._cursor.seq)

    async def _advance(self, start: int, stop: int) -> bytes:
        # The cursor's bytes have no times, so the same events are taken from the store.
        times = []
        async for segment in self._stream.segments(start, stop):
            self._fold.push(segment)
            times.append((round(segment.at, 3), segment.end - segment.seq))
        self._folded = stop
        last_id = event_id(self._stream.id, stop - 1)
        return self._update(last_id, start=start, next=stop, times=times)

    def _last(self, ending: Ending) -> bytes:
        self._ended = True
        self._fold.finish(broken_off=ending != COMPLETED)
        return self._update(None, ending={"state": ending.state, "message": ending.message})

    def _update(self, id: str | None, **fields: object) -> bytes:
        fold = self._fold
        update = {
            "parts": msgspec.to_builtins(fold.take_parts()),
            "facts": fold.facts(),
            "recognised": fold.recognised,
            "first_token_at": fold.first_token_at,
            "problem": fold.problem,
        }
        # An agent's text may hold half a character, which only this encoder takes.
        return encode(json.dumps(update | fields), id=id)
