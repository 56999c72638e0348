"""The base of the parsers of streams whose events hold JSON: model answers and A2A tasks."""

import re
from abc import abstractmethod
from enum import Enum, auto
from typing import Any, Final, Generic, TypeVar

from midstream.errors import (
    EventTooLarge,
    InvalidPayload,
    MidstreamError,
    StreamEnded,
    StreamFailed,
    StreamTruncated,
)
from midstream.sse.compiling import mypyc_attr
from midstream.sse.fields import parse_frame
from midstream.sse.framing import CR, LF, MAX_EVENT_BYTES, Chunk, Framer
from midstream.sse.payloads import (
    DECODING_ERRORS,
    EXPLAINED_BYTES,
    LARGE_PAYLOAD_BYTES,
    MAX_EVENT_LINES,
    check_size,
    error_message,
    explain_body,
    explain_refusal,
    is_error_body,
    is_whole,
    mend,
    quote,
    runs_into_another,
)

EventT = TypeVar("EventT")

_HEARTBEAT_NAMES: Final = (b"ping", b"heartbeat", b"keepalive", b"keep-alive", b"keep_alive")
_FIELD_NAMES: Final = (b"data:", b"event:", b"id:", b"retry:", b"error:")
# Nearly every frame is plain: one line of JSON, and around it at most an id and a harmless name.
# Its lead, from after the id to the JSON's first byte, is most often that of the frame before.
_match_plain_lead: Final = re.compile(rb"(?:event:(?! ?error\n).*+\n)?data: ?[{[]").match
_BARE_PAYLOAD: Final = re.compile(rb'\s*\{.*"(?:delta|candidates|artifact)"\s*:')


class Cut(Enum):
    """Where the bytes of a stream stopped."""

    NONE = auto()
    IN_FRAME = auto()
    IN_PAYLOAD = auto()


@mypyc_attr(allow_interpreted_subclasses=True, serializable=True)
class PayloadParser(Generic[EventT]):
    """Frames a stream, hands each event's data to `_read`, and decides how the stream ended.

    A subclass sets `_began` once a payload has shown that the stream is of its protocol; until
    then, errors explain what came instead. It calls `_fail` for a payload that reports an error.
    `PayloadReader` describes `push`, `finish` and `whole`.
    """

    def __init__(self, max_event_bytes: Any = MAX_EVENT_BYTES) -> None:
        self._framer = Framer(max_event_bytes)
        self._limit = self._framer.limit
        # Whether the stream is under way and the framer holds nothing, so it can be passed by.
        self._between_frames = False
        self._last_lead = b"data: {"
        self._began = False
        self._opening = bytearray()
        self.raised: MidstreamError | None = None
        self._finished = False

    @abstractmethod
    def _read(self, payload: bytes, events: list[EventT]) -> None:
        """Append the events of one payload, which is never empty.

        For one that cannot be read, raise a `MidstreamError` or any error of msgspec's decoding.
        """

    @abstractmethod
    def _fail(self, message: str, payload: bytes, events: list[EventT]) -> None:
        """Record an error that the producer reported. Reading goes on, and `finish` raises it."""

    @abstractmethod
    def _reported_error(self) -> str | None:
        """The first error that `_fail` recorded."""

    @abstractmethod
    def _has_ended(self) -> bool:
        """Whether the payloads so far make a whole stream."""

    def _conclude(self, events: list[EventT], cut: Cut) -> bool:
        """Append any last events, and say whether the stream is whole."""
        return self._has_ended() and cut is Cut.NONE

    @property
    def whole(self) -> bool:
        return self.raised is None and self._reported_error() is None and self._has_ended()

    def push(self, chunk: Chunk) -> list[EventT]:
        events: list[EventT] = []
        try:
            # Most chunks of a live stream are one plain frame, which needs no framer.
            if self._between_frames and type(chunk) is bytes and CR not in chunk:
                is_closed = chunk.endswith(b"\n\n") and len(chunk) <= self._limit
                if is_closed and self._read_plain(chunk, len(chunk) - 2, events):
                    return events
            self._read_chunk(chunk, events)
        except MidstreamError as error:
            if not self._finished:
                self._stop(error, events)
            raise
        return events

    def finish(self) -> list[EventT]:
        if self.raised is not None:
            raise self._repeated_error()
        events: list[EventT] = []
        if self._finished:
            return events
        self._finished, self._between_frames = True, False
        try:
            cut = self._read_last_frame(events)
            is_complete = self._conclude(events, cut)
            if (reported := self._reported_error()) is not None:
                raise StreamFailed(reported)
            if not is_complete:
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
            for frame in error.events:
                self._read_frame(frame, events)
            raise
        for frame in frames:
            self._read_frame(frame, events)
        self._between_frames = bool(frames) and self._began and chunk[-2:] == b"\n\n"

    def _read_frame(self, frame: bytes, events: list[EventT]) -> None:
        if not self._began:
            self._keep_opening(frame)
        if not self._read_plain(frame, len(frame), events):
            for mended in _mend_and_split(frame):
                self._read_fields(mended, events)

    def _read_plain(self, frame: bytes, end: int, events: list[EventT]) -> bool:
        """Read `frame[:end]` if it is plain, and say whether it was."""
        if not frame.startswith(self._last_lead):
            if frame.startswith(b"id:"):
                id_line, _, frame = frame.partition(b"\n")
                end -= len(id_line) + 1
            if not frame.startswith(self._last_lead):
                if (match := _match_plain_lead(frame)) is None:
                    return False
                self._last_lead = match[0]
        payload = frame[len(self._last_lead) - 1 : end]
        if LF in payload:
            payload, _, tail = payload.partition(b"\n")
            if LF in tail or not tail.startswith(b"id:"):
                return False
        if len(payload) > LARGE_PAYLOAD_BYTES:
            return False
        try:
            self._read(payload, events)
        except DECODING_ERRORS as error:
            self._refuse(parse_frame(frame).event, payload, error)
        return True

    def _read_fields(self, frame: bytes, events: list[EventT]) -> None:
        """Read any frame of standard SSE, and an error that it shows other than by its data."""
        fields = parse_frame(frame)
        if fields.data:
            check_size(fields.data)
            try:
                self._read(fields.data, events)
            except DECODING_ERRORS as error:
                self._refuse(fields.event, fields.data, error)
        if self._reported_error() is not None:
            return
        if fields.error is not None:
            self._fail(error_message(fields.error), fields.error, events)
        elif fields.event == b"error":
            self._fail(error_message(fields.data or b""), fields.data or b"", events)
        elif fields.data is None and is_error_body(frame):
            self._fail(error_message(frame), frame, events)
        elif fields.data is None and self._began and _BARE_PAYLOAD.match(frame):
            raise InvalidPayload(f"a piece of the answer lacks its 'data:': {quote(frame)}")

    def _refuse(self, name: bytes | None, payload: bytes, error: Exception) -> None:
        """Raise for a payload that `_read` could not take, unless it was never meant as one."""
        # A reported error may be plain text, and nothing that follows one must hide it.
        is_error = name == b"error" or self._reported_error() is not None
        if not (is_error or name in _HEARTBEAT_NAMES or payload.isspace()):
            raise explain_refusal(payload, error) from None

    def _read_last_frame(self, events: list[EventT]) -> Cut:
        """Read a frame that lacks its blank line if it is whole."""
        for rest in self._framer.finish():
            if not self._began:
                self._keep_opening(rest)
            frames = _mend_and_split(rest)
            for frame in frames[:-1]:
                self._read_fields(frame, events)
            if (cut := find_cut(frames[-1])) is not Cut.NONE:
                return cut
            self._read_fields(frames[-1], events)
        return Cut.NONE

    def _keep_opening(self, frame: bytes) -> None:
        if len(self._opening) < EXPLAINED_BYTES:
            self._opening += frame[:EXPLAINED_BYTES] + b"\n\n"

    def _describe_truncation(self, cut: Cut) -> str:
        if not self._began:
            return explain_body(bytes(self._opening).rstrip(b"\n"))
        place = "between events" if cut is Cut.NONE else "inside an event"
        return f"the stream stopped {place}, before its end was marked"

    def _stop(self, error: MidstreamError, events: list[EventT]) -> None:
        error.events = events
        self.raised = error
        self._finished, self._between_frames = True, False

    def _repeated_error(self) -> MidstreamError:
        if self.raised is None:
            return StreamEnded("push() was called after finish()")
        return type(self.raised)(*self.raised.args)


class EndingCheck(Generic[EventT]):
    """Follows a stream frame by frame, to say what `parser` makes of it.

    `unreadable` says why the parser raised, if it did.
    """

    def __init__(self, parser: PayloadParser[EventT]) -> None:
        self.unreadable: str | None = None
        self._judge = parser

    @property
    def error(self) -> str | None:
        """The error that the producer reported."""
        return self._judge._reported_error()

    @property
    def whole(self) -> bool:
        """Whether the parser's `finish` would succeed if the stream stopped here."""
        return self.unreadable is None and self._judge.whole

    def see(self, frame: bytes) -> None:
        """Take the next frame, as `Framer` gives it. It never raises."""
        if self.unreadable is None:
            try:
                self._judge._read_frame(frame, [])
            except MidstreamError as error:
                self.unreadable = str(error)


def _mend_and_split(frame: bytes) -> list[bytes]:
    if frame.count(b"\n") >= MAX_EVENT_LINES:
        raise EventTooLarge(f"an event has more than the limit of {MAX_EVENT_LINES:,} lines")
    return mend(frame).split(b"\n\n")


def find_cut(frame: bytes) -> Cut:
    """Judge a last frame, which no blank line has closed, by what it holds."""
    fields = parse_frame(frame)
    # Events that run into each other are refused for that, which says more than a cut would.
    if fields.data and (is_whole(fields.data) or runs_into_another(fields.data)):
        return Cut.NONE
    report = fields.data if fields.event == b"error" else fields.error
    if report and (is_whole(report) or not report.lstrip().startswith(b"{")):
        return Cut.NONE
    if (fields.data or report or b"").lstrip().startswith(b"{"):
        return Cut.IN_PAYLOAD
    if is_error_body(frame) or not any(map(_could_start_event, frame.split(b"\n"))):
        return Cut.NONE
    return Cut.IN_FRAME


def _could_start_event(line: bytes) -> bool:
    """Whether a line is more than a comment, or than noise such as curl's progress meter."""
    line = line.strip()
    if not line or line.startswith(b":"):
        return False
    is_field = line.startswith(_FIELD_NAMES) or any(name.startswith(line) for name in _FIELD_NAMES)
    return is_field or line.startswith((b"{", b"["))
