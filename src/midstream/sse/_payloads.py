"""The base of the readers of streams whose events hold JSON: model answers and A2A tasks."""

import json
import re
from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

import msgspec

from midstream.errors import (
    InvalidPayload,
    InvalidUtf8,
    MidstreamError,
    StreamEnded,
    StreamFailed,
    StreamTruncated,
)
from midstream.sse._fields import parse_frame
from midstream.sse._framing import CR, LF, MAX_EVENT_BYTES, Chunk, Framer

EventT = TypeVar("EventT")

DONE = b"[DONE]"
DECODING_ERRORS = (ValueError, RecursionError, msgspec.MsgspecError)
_QUOTED_BYTES = 300
_HEARTBEAT_NAMES = frozenset({b"ping", b"heartbeat", b"keepalive", b"keep-alive", b"keep_alive"})

_decode_json = msgspec.json.Decoder().decode

# Nearly every frame is one `data` line after such a head. All others go to the general parser.
_is_plain_head = re.compile(rb"(?:id: .*+\n|)(?:event: (?!error\n).*+\n|)").fullmatch


def quote(data: bytes) -> str:
    """The start of `data`, safe to put in a message, a log or a terminal."""
    text = data[:_QUOTED_BYTES].strip().decode(errors="replace")
    return repr(text) + ("..." if len(data) > _QUOTED_BYTES else "")


def to_payload(data: str | bytes) -> bytes:
    """An event's data as bytes, a lone surrogate becoming its JSON escape."""
    return data.encode(errors="backslashreplace") if isinstance(data, str) else bytes(data)


def load_json(payload: bytes) -> Any:
    """Parse JSON as servers write it, with the `NaN`s and lone surrogates that msgspec refuses."""
    try:
        return _decode_json(payload)
    except DECODING_ERRORS:
        pass
    try:
        return json.loads(payload.decode(), strict=False)
    except UnicodeDecodeError:
        raise InvalidUtf8(f"an event's data is not valid UTF-8: {quote(payload)}") from None
    except RecursionError:
        raise InvalidPayload(f"an event's data is nested too deeply: {quote(payload)}") from None
    except ValueError as error:
        raise InvalidPayload(f"an event's data is not JSON ({error}): {quote(payload)}") from None


def explain_refusal(payload: bytes, error: Exception) -> MidstreamError:
    """The error to raise for a payload on which decoding raised `error`."""
    if isinstance(error, MidstreamError):
        return error
    try:
        load_json(payload)
    except MidstreamError as cause:
        return cause
    return InvalidPayload(f"an event's data has the wrong shape ({error}): {quote(payload)}")


def error_message(payload: bytes) -> str:
    """The producer's own words in a payload that reports an error, or else a quote of it."""
    value = _json_or_none(payload)
    if value is None:
        return payload.decode(errors="replace").strip() or "the stream reported an error"
    return find_message(value) or f"the stream reported an error: {quote(payload)}"


def find_message(value: Any) -> str | None:
    """The text of a parsed error, in whichever of the usual wrappers it comes."""
    candidates = [value]
    for candidate in candidates:
        if isinstance(candidate, str) and candidate:
            return candidate.encode(errors="replace").decode()
        if isinstance(candidate, list):
            candidates += candidate[:1]
        elif isinstance(candidate, dict):
            error = candidate.get("error")
            # Beside a `message`, a string under `error` is only a code or a status line.
            if isinstance(error, dict):
                candidates.append(error.get("message"))
            candidates += map(candidate.get, ("message", "error", "detail", "msg", "errors"))
    return None


def is_error(value: Any) -> bool:
    """Whether parsed JSON that is nothing else has the look of an error."""
    if isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, dict) and bool(
        value.get("error")
        or value.get("errors")
        or value.get("detail")
        or isinstance(value.get("message"), str)
    )


def _json_or_none(payload: bytes) -> Any:
    try:
        return load_json(payload)
    except MidstreamError:
        return None


def _is_whole(payload: bytes) -> bool:
    """Whether a payload that nothing follows shows by itself that it was not cut."""
    return payload.strip() == DONE or isinstance(_json_or_none(payload), dict | list)


def _is_error_body(body: bytes) -> bool:
    """Whether bytes outside any event are a JSON error, as a failed request's body is."""
    return body.lstrip().startswith((b"{", b"[")) and is_error(_json_or_none(body))


class PayloadReader(ABC, Generic[EventT]):
    """Frames a stream, hands each event's data to `_read`, and decides how the stream ended.

    A subclass sets `_began` once a payload has shown that the stream is of its protocol; until
    then, errors quote what came. It calls `_fail` for a payload that reports an error.
    """

    def __init__(self, max_event_bytes: int = MAX_EVENT_BYTES) -> None:
        self._framer = Framer(max_event_bytes)
        self._limit = max_event_bytes
        # Whether the stream is under way and the framer holds nothing, so it can be passed by.
        self._between_frames = False
        self._plain_head = b""
        self._began = False
        self._opening = b""
        self._error: str | None = None
        self._raised: MidstreamError | None = None
        self._finished = False

    @abstractmethod
    def _read(self, payload: bytes, events: list[EventT]) -> None:
        """Append the events of one payload, which is never empty.

        A payload that cannot be read raises a `MidstreamError` or any error of msgspec's decoding.
        """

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
                head, _, rest = chunk.partition(b"data: ")
                payload = rest.removesuffix(b"\n\n")
                if (
                    payload
                    and payload != rest
                    and LF not in payload
                    and CR not in chunk
                    and len(chunk) <= self._limit
                    and (head == self._plain_head or _is_plain_head(head))
                ):
                    self._plain_head = head
                    read = self._read
                    try:
                        read(payload, events)
                    except DECODING_ERRORS as error:
                        self._refuse(chunk, payload, error)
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
            head, _, rest = frame.partition(b"data: ")
            plain = rest and LF not in rest and (head == self._plain_head or _is_plain_head(head))
            if plain:
                self._plain_head = head
            if payload := rest if plain else parse_frame(frame).data:
                read = self._read
                try:
                    read(payload, events)
                except DECODING_ERRORS as error:
                    self._refuse(frame, payload, error)
            if not plain:
                self._find_error(frame, events)

    def _find_error(self, frame: bytes, events: list[EventT]) -> None:
        """Report an error that the frame shows by something other than its data."""
        if self._error is not None:
            return
        fields = parse_frame(frame)
        if fields.error is not None:
            report = fields.error
        elif fields.event == b"error":
            report = fields.data or b""
        elif fields.data is None and _is_error_body(frame):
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
        if fields.data and _is_whole(fields.data):
            return True
        report = fields.data if fields.event == b"error" else fields.error
        if report:
            return _is_whole(report) or not report.lstrip().startswith(b"{")
        only_comments = all(line.strip()[:1] in (b"", b":") for line in frame.split(b"\n"))
        return only_comments or _is_error_body(frame)

    def _keep_opening(self, frame: bytes) -> None:
        if len(self._opening) <= _QUOTED_BYTES:
            self._opening += frame[: _QUOTED_BYTES + 1] + b"\n\n"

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
