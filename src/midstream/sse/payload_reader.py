"""The base of the readers of streams whose events hold JSON: model answers and A2A tasks."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

from midstream.errors import MidstreamError, StreamEnded, StreamFailed, StreamTruncated
from midstream.sse.fields import Fields, parse_frame
from midstream.sse.framing import CR, LF, MAX_EVENT_BYTES, Chunk, Framer
from midstream.sse.payloads import (
    DECODING_ERRORS,
    QUOTED_BYTES,
    error_message,
    explain_refusal,
    is_error_body,
    is_whole,
    quote,
)

EventT = TypeVar("EventT")

_HEARTBEAT_NAMES = frozenset({b"ping", b"heartbeat", b"keepalive", b"keep-alive", b"keep_alive"})

# A plain frame is an optional id line, such a lead, and the rest of that line. Nearly every frame
# is plain, and has the lead of the frame before it. All others go to the general parser.
_match_lead = re.compile(rb"(?:event: (?!error\n).*+\n|)data: ").match
# A line that opens with this byte is an id or an unknown field, and neither matters here.
_I = ord("i")


class PayloadReader(ABC, Generic[EventT]):
    """Frames a stream, hands each event's data to `_read`, and decides how the stream ended.

    A subclass sets `_began` once a payload has shown that the stream is of its protocol; until
    then, errors quote what came. It calls `_fail` for a payload that reports an error.
    """

    # Appends the events of one payload, which is never empty. For one that cannot be read, it
    # raises a `MidstreamError` or any error of msgspec's decoding. A method, or a callable that the
    # subclass swaps as it learns more.
    _read: Callable[[bytes, list[EventT]], None]

    def __init__(self, max_event_bytes: int = MAX_EVENT_BYTES) -> None:
        self._framer = Framer(max_event_bytes)
        self._limit = max_event_bytes
        # Whether the stream is under way and the framer holds nothing, so it can be passed by.
        self._between_frames = False
        self._lead = b"data: "
        self._began = False
        self._opening = b""
        self._error: str | None = None
        self._raised: MidstreamError | None = None
        self._finished = False

    @abstractmethod
    def _conclude(self, events: list[EventT], cut: bool) -> bool:
        """Append any last events, and say whether the producer marked the end of the stream.

        `cut` says that the bytes stopped inside an event, which was dropped.
        """

    def _fail(self, message: str, payload: bytes, events: list[EventT]) -> None:
        """Record an error that the producer reported. Reading goes on, and `finish` raises it."""
        if self._error is None:
            self._error = message

    def push(self, chunk: Chunk) -> list[EventT]:
        """Take the next bytes of the stream, cut anywhere, and return the events they complete.

        Raises `InvalidPayload`, `InvalidUtf8` or `EventTooLarge`, with the events that came
        before the fault in `.events`. A reader that has raised keeps raising.
        """
        events: list[EventT] = []
        try:
            if self._between_frames and type(chunk) is bytes:
                # Most chunks are one plain frame, which needs neither framer nor parser.
                frame = chunk.removesuffix(b"\n\n")
                if frame != chunk and CR not in frame and len(frame) <= self._limit:
                    lines = frame.partition(b"\n")[2] if chunk[0] == _I else frame
                    payload = lines.removeprefix(self._lead)
                    if payload == lines:
                        payload = self._after_new_lead(lines)
                    if payload and LF not in payload:
                        read = self._read
                        try:
                            read(payload, events)
                        except DECODING_ERRORS as error:
                            self._refuse(frame, payload, error)
                        return events
            self._read_chunk(chunk, events)
        except MidstreamError as error:
            if not self._finished:
                self._stop(error, events)
            raise
        return events

    def finish(self) -> list[EventT]:
        """Say that no more bytes will come, and return the last events.

        Raises `StreamFailed` if the producer reported an error, and `StreamTruncated` if it had
        not marked the end. Either has the last events in `.events`.
        """
        if self._raised is not None:
            raise self._repeated_error()
        events: list[EventT] = []
        if self._finished:
            return events
        self._finished, self._between_frames = True, False
        try:
            cut = self._read_last_frame(events)
            complete = self._conclude(events, cut)
            if self._error is not None:
                raise StreamFailed(self._error)
            if not complete:
                raise StreamTruncated(self._describe_truncation(cut))
        except MidstreamError as error:
            self._stop(error, events)
            raise
        return events

    def _read_chunk(self, chunk: Chunk, events: list[EventT]) -> None:
        if self._finished:
            raise self._repeated_error()
        try:
            frames = self._framer.push(chunk)
        except MidstreamError as error:
            self._read_frames(error.events, events)
            raise
        if frames:
            self._read_frames(frames, events)
            self._between_frames = self._began and chunk[-2:] == b"\n\n"
        else:
            self._between_frames = False

    def _read_frames(self, frames: list[bytes], events: list[EventT]) -> None:
        for frame in frames:
            if not self._began:
                self._keep_opening(frame)
            lines = frame.partition(b"\n")[2] if frame[0] == _I else frame
            payload = lines.removeprefix(self._lead)
            if payload == lines:
                payload = self._after_new_lead(lines)
            fields = None
            if not payload or LF in payload:
                fields = parse_frame(frame)
                payload = fields.data or b""
            if payload:
                read = self._read
                try:
                    read(payload, events)
                except DECODING_ERRORS as error:
                    self._refuse(frame, payload, error)
            if fields is not None and self._error is None:
                self._find_error(frame, fields, events)

    def _after_new_lead(self, lines: bytes) -> bytes:
        """What follows the lead of `lines`, which is then expected again; empty if it has none."""
        if (match := _match_lead(lines)) is None:
            return b""
        self._lead = lead = match[0]
        return lines.removeprefix(lead)

    def _find_error(self, frame: bytes, fields: Fields, events: list[EventT]) -> None:
        """Report an error that the frame shows by something other than its data."""
        if fields.error is not None:
            report = fields.error
        elif fields.event == b"error":
            report = fields.data or b""
        elif fields.data is None and is_error_body(frame):
            report = frame
        else:
            return
        self._fail(error_message(report), report, events)

    def _refuse(self, frame: bytes, payload: bytes, error: Exception) -> None:
        """Raise for a payload that `_read` could not take, unless it was never meant as one."""
        name = parse_frame(frame).event
        # A reported error may be plain text, and nothing that follows one must hide it.
        if name == b"error" or self._error or name in _HEARTBEAT_NAMES or payload.isspace():
            return
        raise explain_refusal(payload, error) from None

    def _read_last_frame(self, events: list[EventT]) -> bool:
        """Read a frame that lacks its blank line if it is whole. Return whether it was cut."""
        for frame in self._framer.finish():
            if not self._is_whole_frame(frame):
                self._keep_opening(frame)
                return True
            self._read_frames([frame], events)
        return False

    @staticmethod
    def _is_whole_frame(frame: bytes) -> bool:
        fields = parse_frame(frame)
        if fields.data and is_whole(fields.data):
            return True
        report = fields.data if fields.event == b"error" else fields.error
        if report:
            return is_whole(report) or not report.lstrip().startswith(b"{")
        only_comments = all(line.strip()[:1] in (b"", b":") for line in frame.split(b"\n"))
        return only_comments or is_error_body(frame)

    def _keep_opening(self, frame: bytes) -> None:
        if len(self._opening) <= QUOTED_BYTES:
            self._opening += frame[: QUOTED_BYTES + 1] + b"\n\n"

    def _describe_truncation(self, cut: bool) -> str:
        if self._began:
            place = "inside an event" if cut else "between events"
            return f"the stream stopped {place}, before its end was marked"
        if self._opening.strip():
            return f"the stream ended without an answer; it held {quote(self._opening)}"
        return "the stream was empty"

    def _stop(self, error: MidstreamError, events: list[EventT]) -> None:
        error.events = events
        self._raised = error
        self._finished, self._between_frames = True, False

    def _repeated_error(self) -> MidstreamError:
        if self._raised is None:
            return StreamEnded("push() was called after finish()")
        return type(self._raised)(*self._raised.args)
