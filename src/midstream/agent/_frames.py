"""A2A events as the log keeps them, and a cursor that serves them to a request.

The hub writes its own id line first. After it comes the frame that clients get, whose id is the
task's or, in a stream that is no turn of a task, the hub's once more.
"""

from collections.abc import Callable
from functools import partial

from midstream.asgi._agent._envelope import Envelope
from midstream.asgi._interrupt import Interrupt
from midstream.hub import Reply
from midstream.hub._cursor import Cursor, Failure
from midstream.hub._reply import Frames, stream_body, stream_reply
from midstream.hub._session import Session
from midstream.sse import event_id, parse_event_id
from midstream.stores.contract import Ending, Record


def served_id(frame: bytes) -> tuple[str, int]:
    """The id that clients see, which is on a logged frame's last line."""
    return parse_event_id(frame.rpartition(b"\n")[2].removeprefix(b"id: ").decode())


async def last_event(session: Session, stream_id: str, record: Record) -> tuple[int, bytes] | None:
    """The hub's seq and the logged frame of the last event in `record`, or of a later one."""
    (page,) = await session.log.read([(stream_id, max(0, record.next - 1))], 1)
    if page is None or not page.segments:
        return None
    segment = page.segments[-1]
    return segment.end - 1, segment.data.rsplit(b"\n\n", 2)[-2]


class EventCursor:
    """Reads one stream, written for `source`, as the answer to the request of `envelope`.

    `first_id` is the id of the first event to come. The stream's failure is one more event, and
    `spent` says that the reader has had that too.
    """

    def __init__(
        self,
        cursor: Cursor,
        source: Envelope,
        envelope: Envelope,
        first_id: tuple[str, int],
        *,
        spent: bool = False,
    ) -> None:
        self.interrupt = cursor.interrupt
        self.close = cursor.close
        self._cursor = cursor
        self._envelope = envelope
        self._restate = None if source == envelope else partial(envelope.restate, source=source)
        self._first_id = first_id
        self._last_line = b""
        self._spent = spent

    async def read(self) -> bytes | None:
        if self._spent:
            return None
        try:
            logged = await self._cursor.read()
        except Failure as failure:
            if failure.seq is None:
                raise
            self._spent = True
            return self._error_event(failure.ending)
        if not logged:
            return logged
        self._last_line = logged[logged.rindex(b"\nid: ") : -2]
        if self._restate is None and logged.find(b"\n\n") == len(logged) - 2:
            return logged.partition(b"\n")[2]  # the usual case, of one event
        frames = [frame.partition(b"\n")[2] for frame in logged.split(b"\n\n")]
        if self._restate is None:
            return b"\n\n".join(frames)
        return b"".join(map(self._restate, frames[:-1]))

    def _error_event(self, ending: Ending) -> bytes:
        name, seq = self._first_id
        if self._last_line:
            name, last_seq = served_id(self._last_line)
            seq = last_seq + 1
        error = self._envelope.error(500, ending.type, ending.message)
        return self._envelope.error_event(error, event_id(name, seq))


def events_reply(
    session: Session, open_cursor: Callable[[], Frames], envelope: Envelope, interrupt: Interrupt
) -> Reply:
    """A cursor's events as a response, with errors in the form that the request's client knows."""

    def unlogged_error(type: str, message: str, seq: int | None) -> bytes:
        return envelope.error_event(envelope.error(500, type, message), None)

    body = stream_body(open_cursor, unlogged_error, session.limits, interrupt.fire)
    return stream_reply(body, session.limits)
