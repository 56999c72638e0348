"""Where a reader is in a stream. A cursor turns the bytes of many connections into whole frames."""

from abc import ABC, abstractmethod

from midstream.client._endings import is_last_frame
from midstream.client._http import LONGEST_WAIT
from midstream.errors import EventTooLarge
from midstream.sse import resume_from
from midstream.sse.fields import parse_frame
from midstream.sse.framing import Framer
from midstream.sse.wire import END

# Keeps a server that sends no `retry` and has nothing new from being asked in a tight loop.
DEFAULT_RETRY = 1.0


class Gap(Exception):
    """Going on would lose or repeat events."""


class Cursor(ABC):
    """`advanced` says whether the current connection has brought anything new and whole."""

    def __init__(self, last_id: bytes, max_event_bytes: int) -> None:
        self.advanced = False
        self._last_id = last_id
        self._max_event_bytes = max_event_bytes
        self._framer = Framer(max_event_bytes)

    @property
    def last_id(self) -> bytes:
        return self._last_id

    @property
    def tail(self) -> bytes:
        """What the current connection has brought since its last whole frame."""
        return self._framer.tail

    def feed(self, chunk: bytes) -> bytes:
        """The frames that `chunk` completes. `EventTooLarge` has them as its one event."""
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

    @abstractmethod
    def _pass(self, frames: list[bytes]) -> bytes:
        """Move past `frames`, and return the bytes that the caller gets."""

    @abstractmethod
    def ending(self, clean: bool) -> bytes | None:
        """The last bytes for the caller if the stream ended with this connection, else `None`."""

    def least_delay(self, clean: bool) -> float:
        """The seconds that the server wants between this connection and the next."""
        return 0.0


class LogCursor(Cursor):
    """In a midstream server's log: every event has an id, and a last line marks the end."""

    def __init__(self, last_id: bytes, max_event_bytes: int, location: str) -> None:
        super().__init__(last_id, max_event_bytes)
        self._location = location
        self._last_frame = b""
        self._ended = False
        self._seam = resume_from(last_id)

    @property
    def last_id(self) -> bytes:
        return parse_frame(self._last_frame).id or self._last_id

    @property
    def complete(self) -> bool:
        """Whether the last event has come, even if the line that marks the end has not."""
        return self._has_end_line() or is_last_frame(self._last_frame)

    def reconnect(self) -> None:
        if self._last_frame and not parse_frame(self._last_frame).id:
            raise Gap("its last event has no id")
        super().reconnect()
        self._seam = resume_from(self.last_id)

    def ending(self, clean: bool) -> bytes | None:
        if self._has_end_line():
            return b"" if self._ended else self.tail
        # A closing error or task that is not in the log has no id, so no resume gets past it.
        last = self._last_frame
        return END if last and not parse_frame(last).id and is_last_frame(last) else None

    def _has_end_line(self) -> bool:
        return self._ended or (b"\n" + self.tail).endswith(b"\n" + END)

    def _pass(self, frames: list[bytes]) -> bytes:
        if self._seam:
            frames = self._join(frames, *self._seam)
            if not frames:
                return b""
        self.advanced = True
        last = frames[-1]
        # The usual frame has its id first, and need not be parsed unless a cut comes.
        if last.startswith(b"id: ms_"):
            self._last_frame = last
        else:
            self._note(frames)
        frames.append(b"")
        return b"\n\n".join(frames)

    def _note(self, frames: list[bytes]) -> None:
        """Find the last event and the last id among frames of any shape."""
        previous, newest = self._last_frame, None
        for frame in reversed(frames):
            fields = parse_frame(frame)
            if fields.data is None:
                self._ended |= frame.rpartition(b"\n")[2] + b"\n" == END
            elif newest is None:
                newest = self._last_frame = frame
            if fields.id:
                self._last_id = fields.id
                return
        self._last_id = parse_frame(previous).id or self._last_id

    def _join(self, frames: list[bytes], stream_id: str, last_seq: int) -> list[bytes]:
        """Check where a resumed stream begins, since something on the way may drop our header."""
        for index, frame in enumerate(frames):
            fields = parse_frame(frame)
            position = resume_from(fields.id)
            if position and position[0] == stream_id:
                if position[1] <= last_seq:
                    continue
                # A task's seq may jump between its turns, but a generated stream's never does.
                if position[1] > last_seq + 1 and f"midstream={stream_id}" in self._location:
                    raise Gap(f"the server went from event {last_seq} to event {position[1]}")
            elif fields.data is None:
                continue
            self._seam = None
            return frames[index:]
        return []


class BrowserCursor(Cursor):
    """In any other server's stream, by the rules of `EventSource`."""

    def __init__(self, last_id: bytes, max_event_bytes: int, follow: bool) -> None:
        super().__init__(last_id, max_event_bytes)
        self._follow = follow
        self._retry: float | None = None
        self._id_when_connected = last_id

    def reconnect(self) -> None:
        super().reconnect()
        self._id_when_connected = self._last_id

    def ending(self, clean: bool) -> bytes | None:
        return self.tail if clean and not self._follow else None

    def least_delay(self, clean: bool) -> float:
        # Unlike an id, `retry` counts as soon as its line ends.
        self._note_retry(parse_frame(self.tail.rpartition(b"\n")[0]).retry)
        if self._retry is not None:
            return self._retry
        return DEFAULT_RETRY if clean or self._last_id == self._id_when_connected else 0.0

    def _pass(self, frames: list[bytes]) -> bytes:
        self.advanced = True
        whole = b"\n\n".join([*frames, b""])
        if b"retry" in whole:
            for frame in frames:
                self._note_retry(parse_frame(frame).retry)
        for frame in reversed(frames):
            if b"id" in frame and (event_id := parse_frame(frame).id) is not None:
                self._last_id = event_id
                break
        return whole

    def _note_retry(self, milliseconds: int | None) -> None:
        if milliseconds is not None:
            self._retry = min(milliseconds / 1000, LONGEST_WAIT)
