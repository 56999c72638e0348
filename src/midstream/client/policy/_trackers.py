"""Where a reader is in a stream. There is a tracker for each kind of server.

A tracker turns the bytes of many connections into one body. It passes whole frames on, notes the
position after them, says whether the stream has ended, and names the request that goes on from it.
The one here is for midstream's own streams; those for other servers' are in `_foreign`.
"""

import re
from abc import ABC, abstractmethod

from midstream.client.policy._endings import is_last_frame
from midstream.client.policy._messages import RequestHead
from midstream.client.policy._retries import PolicyOptions
from midstream.errors import EventTooLarge, MidstreamError
from midstream.sse import resume_from, wire
from midstream.sse.fields import parse_frame
from midstream.sse.framing import Framer

_opens_with_data = re.compile(rb"(?::.*\n|event:.*\n)*+data:").match


class Unresumable(MidstreamError):
    """A stream was cut, and going on is refused, takes too long, or would lose or repeat events."""

    def __init__(self, reason: str, last_event_id: str, status: int | None = None) -> None:
        super().__init__(f"the stream was cut and cannot be resumed: {reason}")
        self.last_event_id = last_event_id
        self.status = status


class BodyTracker(ABC):
    """`advanced` says whether the current connection has brought anything new and whole.

    `over` says that the stream has ended or been given up, and no more requests are due.
    """

    def __init__(self, request: RequestHead, options: PolicyOptions) -> None:
        self.advanced = False
        self.over = False
        self._request = request
        self._max_event_bytes = options.max_event_bytes
        self._framer = Framer(options.max_event_bytes)

    @property
    def last_id(self) -> bytes:
        return b""

    @property
    def tail(self) -> bytes:
        """What the current connection has brought since its last whole frame."""
        return self._framer.tail

    def feed(self, chunk: bytes) -> bytes:
        """The bytes that `chunk` adds to the body. An error has them as its one event."""
        try:
            frames = self._framer.push(chunk)
        except EventTooLarge as error:
            error.events = [self._pass(error.events)] if error.events else []
            raise
        return self._pass(frames) if frames else b""

    def reconnect(self) -> None:
        """Forget the unfinished frame, which the next connection will bring again."""
        self._framer = Framer(self._max_event_bytes)
        self.advanced = False

    def _pass(self, frames: list[bytes]) -> bytes:
        """Move past `frames`, and return the bytes that the caller gets."""
        return join_frames(frames)

    @abstractmethod
    def ending(self, clean: bool) -> bytes | None:
        """The last bytes for the caller if the stream ended with this connection, else `None`."""

    def resume(self) -> RequestHead | None:
        """The request for the rest, or `None` if the connection's own error must stand."""
        return None

    def least_delay(self, clean: bool) -> float:
        """The seconds that the server wants between this connection and the next."""
        return 0.0

    def give_up(self, reason: str, status: int | None = None) -> Unresumable:
        self.over = True
        return Unresumable(reason, self.last_id.decode(errors="replace"), status)

    def _get_after_last_id(self, url: str) -> RequestHead:
        request = self._request.follow_up("GET", url)
        return request.with_header("Last-Event-ID", self.last_id.strip())


def join_frames(frames: list[bytes]) -> bytes:
    return b"\n\n".join(frames) + b"\n\n" if frames else b""


class LogTracker(BodyTracker):
    """In a midstream server's log: every event has an id, and a last line marks the end."""

    def __init__(self, request: RequestHead, options: PolicyOptions, location: str | None) -> None:
        super().__init__(request, options)
        self.location = location
        given = request.header("last-event-id")
        self._seam = position_of(given)
        self._last_id = given if self._seam else b""
        self._last_frame = b""
        self._ended = False

    @property
    def last_id(self) -> bytes:
        return parse_frame(self._last_frame).id or self._last_id

    @property
    def complete(self) -> bool:
        """Whether the last event has come, even if the line that marks the end has not."""
        return self._has_end_line() or self._has_last_event()

    def ending(self, clean: bool) -> bytes | None:
        if self._has_end_line():
            return wire.END if self._ended else self.tail
        # A closing error or task that is not in the log has no id, so no resume gets past it.
        return wire.END if self._lacks_id() and self._has_last_event() else None

    def resume(self) -> RequestHead:
        if self._lacks_id():
            raise self.give_up("its last event has no id")
        if self.location is None and self._request.method != "GET":
            raise self.give_up("it has no location")
        return self._get_after_last_id(self.location or self._request.url)

    def reconnect(self) -> None:
        super().reconnect()
        self._seam = position_of(self.last_id)

    def _has_end_line(self) -> bool:
        return self._ended or (b"\n" + self.tail).endswith(b"\n" + wire.END)

    def _has_last_event(self) -> bool:
        return is_last_frame(self._last_frame)

    def _lacks_id(self) -> bool:
        return bool(self._last_frame) and not parse_frame(self._last_frame).id

    def _pass(self, frames: list[bytes]) -> bytes:
        events = []
        for frame in frames:
            # The usual frame has data and then an id, and need not be parsed unless a cut comes.
            is_usual = _opens_with_data(frame) and frame.rfind(b"\nid: ") >= 0
            if (is_usual and not self._seam) or self._is_new_event(frame):
                self._last_frame = frame
                events.append(frame)
        if not events:
            return b""
        self.advanced = True
        return join_frames(events)

    def _is_new_event(self, frame: bytes) -> bool:
        fields = parse_frame(frame)
        if fields.data is None:
            self._ended |= frame.rpartition(b"\n")[2] + b"\n" == wire.END
            if fields.id and not self.last_id:
                self._last_id = fields.id
            return False
        if not fields.id:
            if wire.READER_DROPPED.encode() in frame.lower():
                return False
            self._last_id = self.last_id
        elif self._seam and self._came_before(fields.id, *self._seam):
            return False
        self._seam = None
        return True

    def _came_before(self, event_id: bytes, stream_id: str, last_seq: int) -> bool:
        """Check where a resumed stream begins, since something on the way may drop our header."""
        position = resume_from(event_id)
        if position is None:
            return False
        name, seq = position
        if name != stream_id:
            if wire.is_generated(name) and wire.is_generated(stream_id):
                raise self.give_up("the server began another stream")
            return False
        # A task's seq may jump between its turns, but that of any other stream never does.
        is_whole_log = self.location is None or f"{wire.STREAM_PARAMETER}={name}" in self.location
        if seq > last_seq + 1 and is_whole_log:
            raise self.give_up(f"the server went from event {last_seq} to event {seq}")
        return seq <= last_seq


def position_of(event_id: bytes) -> tuple[str, int] | None:
    """The stream that one of midstream's ids names, and the last seq that its holder has had."""
    if event_id.endswith(f":{wire.START_MARK}".encode()):
        return event_id.decode(errors="replace").rpartition(":")[0], -1
    return resume_from(event_id)
