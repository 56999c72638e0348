"""Turns the bytes of an app's response into the events of a stream."""

from midstream.errors import EventTooLarge
from midstream.hub._appender import Appender
from midstream.sse.fields import parse_frame
from midstream.sse.framing import LF, Framer
from midstream.sse.payloads import error_message
from midstream.stores.contract import Ending, State

_KEPT_FIELDS = {b"data", b"event", b"retry"}
_LONGEST_MESSAGE = 4096
_PREAMBLE_BYTES = 4096


class OwnIds(Exception):
    """The app's first event has an id. `sent` is what the app has sent, for passing on."""

    def __init__(self, sent: bytes) -> None:
        self.sent = sent


class Capture:
    """Keeps each event's name, data and `retry`, and drops ids, comments and dataless frames."""

    def __init__(self, appender: Appender, max_event_bytes: int, *, replace_ids: bool) -> None:
        self._appender = appender
        self._framer = Framer(max_event_bytes)
        self._retry = b""  # from a frame without data, to go out with the next event
        # The bytes before the first event, for as long as the response may have to be left alone.
        self._preamble = None if replace_ids else bytearray()

    @property
    def undecided(self) -> bool:
        """Whether the first event, which shows if the app sets ids, is still to come."""
        return self._preamble is not None

    @property
    def seen_to_end(self) -> bool:
        """Whether the events themselves show that the stream is whole. Plain SSE cannot tell."""
        return False

    async def push(self, chunk: bytes) -> None:
        """Add the events that `chunk` completes. Raises `OwnIds` and `EventTooLarge`."""
        if self._preamble is not None:
            self._preamble += chunk
        try:
            frames = self._framer.push(chunk)
        except EventTooLarge as error:
            for frame in error.events:
                if self._add(frame):
                    await self._flush()
            raise
        for frame in frames:
            if self._add(frame):
                await self._flush()
        if self._preamble and frames and len(self._preamble) > _PREAMBLE_BYTES:
            self._preamble[:] = self._framer.tail  # the rest was pings

    def decide(self) -> None:
        """The body has ended. Raises `OwnIds` for an only event that lacks its blank line."""
        preamble, self._preamble = self._preamble, None
        if preamble is not None and parse_frame(self._framer.tail).id:
            raise OwnIds(bytes(preamble))

    def finish(self) -> None:
        """Add a last event that lacks its blank line. Only after a clean end."""
        for frame in self._framer.finish():
            self._add(frame)

    def _keep(self, frame: bytes) -> bool:
        """Log an event's lines. If this is true, `_flush` is awaited before the next."""
        return self._appender.add(frame + b"\n\n")

    async def _flush(self) -> None:
        await self._appender.flush()

    def _add(self, frame: bytes) -> bool:
        if not self._appender.accepting:
            return False
        head, _, last = frame.rpartition(b"\n")
        if (
            last[:5] == b"data:"
            and (not head or (head[:6] == b"event:" and LF not in head))
            and not self._retry
        ):
            self._preamble = None
            return self._keep(frame)
        return self._add_unusual(frame)

    def _add_unusual(self, frame: bytes) -> bool:
        fields = parse_frame(frame)
        if fields.id and self._preamble is not None:
            raise OwnIds(bytes(self._preamble))
        must_flush = False
        if fields.data is not None:
            lines = [line for line in frame.split(b"\n") if line.partition(b":")[0] in _KEPT_FIELDS]
            must_flush = self._keep(self._retry + b"\n".join(lines))
            self._retry, self._preamble = b"", None
        elif fields.retry is not None:
            self._retry = b"retry: %d\n" % fields.retry
        if fields.error is not None:
            # Clients drop such a line, and would take the failed answer for a whole one.
            message = error_message(fields.error)[:_LONGEST_MESSAGE]
            self._appender.end(Ending(State.FAILED, "upstream_error", message))
        return must_flush
