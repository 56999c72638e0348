"""`--events`: any event stream as lines of JSON."""

from collections.abc import Callable

import msgspec

from midstream.cli._screen import Screen
from midstream.errors import MidstreamError, StreamFailed, StreamTruncated
from midstream.sse import Decoder, Event
from midstream.sse.payloads import error_message, is_whole


class _Line(msgspec.Struct, gc=False):
    id: str | None
    event: str | None
    data: str


class EventListing:
    """Prints events, and judges a stream by what every event stream has in common."""

    def __init__(self, screen: Screen) -> None:
        self.count = 0
        self._screen = screen
        self._decoder = Decoder()
        self._encoder = msgspec.json.Encoder()
        self._error: str | None = None

    def push(self, chunk: bytes) -> None:
        self._print(lambda: self._decoder.push(chunk))

    def finish(self) -> None:
        """Print a last event that lacks its blank line, and raise if the stream went wrong."""
        last_line = self._decoder.tail.rpartition(b"\n")[2].strip()
        last = self._decoder.finish()
        in_field = self.count and last_line and not last_line.startswith(b":")
        if _is_fragment(last[0].data.encode()) if last else in_field:
            raise StreamTruncated("the stream stopped inside an event")
        self._print(lambda: last)
        if self._error is not None:
            raise StreamFailed(self._error)

    def _print(self, decode: Callable[[], list[Event]]) -> None:
        events: list[Event] = []
        try:
            events = decode()
        except MidstreamError as error:
            events = error.events
            raise
        finally:
            self.count += len(events)
            lines = [_Line(event.id, event.event, event.data) for event in events]
            self._screen.write_json(self._encoder.encode_lines(lines).decode())
            for event in events:
                if event.event == "error" and self._error is None:
                    self._error = error_message(event.data.encode())


def _is_fragment(data: bytes) -> bool:
    """Whether data that nothing follows is plainly the start of something longer."""
    return data[:1] in (b"", b"{", b"[") and not is_whole(data)
