"""The work behind `Decoder` and `FrameDecoder`: runs of frames become events, or text."""

from typing import Any, Final

from midstream.errors import InvalidUtf8
from midstream.sse._records import Event
from midstream.sse.fields import LONG_TEXT, parse_number, read_lines, split_field
from midstream.sse.framing import LF, BaseFramer, T, split_run

# Compiled code looks an imported class up at each use, but not a constant.
_new_event: Final = Event


class TextParser(BaseFramer[T]):
    """A framer whose results are text, so that it must repair or refuse what is not UTF-8."""

    def __init__(self, repair: bool, max_event_bytes: Any) -> None:
        super().__init__(max_event_bytes)
        self._repair = repair

    def _convert_invalid(self, run: bytes) -> list[T]:
        try:
            repaired = run.decode("utf-8", "replace" if self._repair else "strict")
        except UnicodeDecodeError as cause:
            sound_frames, _, start_of_frame = run[: cause.start].rpartition(b"\n\n")
            offset = len(start_of_frame.lstrip(b"\n"))
            error = InvalidUtf8(f"an event is not valid UTF-8 at its byte {offset}")
            self._fail(error, sound_frames)
        return self._convert(repaired.encode())


class FrameParser(TextParser[str]):
    def _convert(self, run: bytes) -> list[str]:
        try:
            return [frame.decode() for frame in split_run(run)]
        except UnicodeDecodeError:
            return self._convert_invalid(run)


class EventParser(TextParser[Event]):
    # Users may set it, and compiled code would refuse anything but a `str`.
    last_event_id: Any = ""
    retry: int | None = None
    # The next event's name is nearly always that of the last.
    _name = ""
    _name_line = b""
    _named_start = b""  # that line, and the `data: ` after it

    def _convert(self, run: bytes) -> list[Event]:
        try:
            # One data line, alone or after that name, is the commonest run by far.
            if run.startswith(b"data: "):
                if len(run) >= LONG_TEXT:
                    if run.find(LF) == len(run) - 2:
                        return [_new_event(_long_value(run, -2))]
                elif LF not in (data := run[6:-2]):
                    return [_new_event(data.decode())]
            elif self._named_start and len(run) < LONG_TEXT:
                start = self._named_start
                if run.startswith(start) and LF not in (data := run[len(start) : -2]):
                    return [_new_event(data.decode(), self._name)]
            return self._read_events(run)
        except UnicodeDecodeError:
            return self._convert_invalid(run)

    def _read_events(self, run: bytes) -> list[Event]:
        events = []
        data: str | None = None
        more_data: bytearray | None = None
        event = id = None
        retry = self.retry
        for line in read_lines(run):
            if line == b"\n":
                if data is not None:
                    if more_data is not None:
                        data += more_data.decode()
                    events.append(_new_event(data, event, id))
                # Only now is the whole frame known to be sound.
                if id is not None:
                    self.last_event_id = id
                self.retry = retry
                data = more_data = event = id = None
            elif line == self._name_line:
                event = self._name
            elif data is None and line.startswith(b"data: "):
                data = line[6:-1].decode() if len(line) < LONG_TEXT else _long_value(line, -1)
            elif line.startswith(b"id: ") and 0 not in line:
                id = line[4:-1].decode()
            else:
                name, value = split_field(line)
                if name == b"data":
                    if data is None:
                        data = value.decode()
                    elif more_data is None:
                        more_data = bytearray(b"\n" + value)
                    else:
                        more_data += b"\n" + value
                elif name == b"event":
                    event = self._name = value.decode()
                    self._name_line, self._named_start = line, line + b"data: "
                elif name == b"id" and 0 not in value:
                    id = value.decode()
                elif name == b"retry" and (delay := parse_number(value.decode())) is not None:
                    retry = delay
                else:
                    line.decode()  # Comments and unknown fields must be UTF-8 too.
        return events


def _long_value(data_line: bytes, end: int) -> str:
    """An image, say, of which this saves a copy."""
    return str(memoryview(data_line)[6:end], "utf-8")
