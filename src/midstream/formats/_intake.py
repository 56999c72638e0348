"""Turn a source's SSE bytes, cut anywhere, into the frames of a log.

Nearly every chunk of a live stream is one *ordinary* frame: a `data:` line, perhaps after an
`event:` line, and perhaps with an `id:` line at either end. Such a chunk goes straight to the
judge. Any other goes through the framer, and a frame that is not ordinary is sorted into the lines
to keep and the rest. The rest may be an `error:` line, a damaged piece of an answer, or a body that
was never an event stream.
"""

import re
from typing import Any, Final

from msgspec import Raw

from midstream.errors import EventTooLarge, InvalidPayload
from midstream.formats._checks import fields_of, is_done, is_empty_chat_chunk, kind_by_signature
from midstream.formats._judge import MAX_MESSAGE_LENGTH, Fault, Judge, logged_error, upstream_error
from midstream.formats._kinds import PLAIN, Format
from midstream.formats.agents import AgentFormat
from midstream.sse.encoding import encode_json
from midstream.sse.framing import CR, LF, Chunk, Framer, normalise_newlines
from midstream.sse.payload_parser import Cut, find_cut
from midstream.sse.payloads import (
    EXPLAINED_BYTES,
    MAX_EVENT_LINES,
    error_message,
    explain_body,
    is_error_body,
    json_or_none,
    mend,
)

# Input is worked through in pieces, since a short line or frame costs many times its size.
_PIECE_BYTES: Final = 64 * 1024
_COLON: Final = ord(":")

_ORDINARY: Final = re.compile(rb"(?:id:.*+\n)?((?:event:.*+\n)?data:.*+)(?:\nid:.*+)?")

# Each of these matches a line together with the LF before it.
_KEPT_LINE: Final = re.compile(rb"\n(?:data|event|retry)(?![^:\n]).*")
_OTHER_LINE: Final = re.compile(rb"\n(?!:|(?:data|event|retry|id)(?![^:\n])).+")
_ERROR_LINE: Final = re.compile(rb"\nerror(?![^:\n]):? ?(.*)")

# An id that the standard takes, and that is not empty.
_ID_LINE: Final = re.compile(rb"^id: ?+[^\0\n]++$", re.MULTILINE)

# The errors with which midstream itself ends a stream.
_ENDING_ERRORS: Final = (
    *("stream_failed", "stream_cancelled", "upstream_error"),
    *("key_answered", "events_expired", "unknown_stream"),
)

_TOO_LARGE: Final = "An event of the stream is larger than the server's limit."
_NOT_UTF8: Final = "The agent sent an event that is not valid UTF-8."


class Intake:
    """Takes the body of one response, and gives its events as a log keeps them.

    A frame that it returns has only its `event`, `retry` and `data` lines, joined by LF.

    Attributes:
        judge: What follows the events.
        own_ids: `None` until the first event; then whether it, or a frame before it, had an id.
        fault: Set as soon as the stream must fail, and by `finish`. Nothing is taken after that.
    """

    def __init__(
        self, format: Format | None = None, *, max_event_bytes: Any, check_endings: object = True
    ) -> None:
        self.judge = Judge(format, check_endings=check_endings)
        self.own_ids: bool | None = None
        self.fault: Fault | None = None
        self._framer = Framer(max_event_bytes)
        self._limit = self._framer.limit
        self._is_agent = isinstance(format, AgentFormat)
        # Whether the framer holds nothing and no line waits for the next event.
        self._between_events = False
        self._saw_id = False
        self._retry = b""  # from a frame without data, to go out with the next event
        self._text = b""  # the start of the lines since the last event that are no fields
        self._last = b""

    @property
    def tail(self) -> bytes:
        """The unfinished frame."""
        return self._framer.tail

    @property
    def ended(self) -> bool:
        """Whether the events themselves say that no more will come."""
        return is_done(self._last) if self.judge.format is PLAIN else self.judge.over

    def push(self, chunk: Chunk) -> list[bytes]:
        """Take the next bytes, and return the frames that they complete. It never raises."""
        if self._between_events and type(chunk) is bytes:
            text = normalise_newlines(chunk) if CR in chunk and chunk[-1] == LF else chunk
            frame = text[:-2] if text.endswith(b"\n\n") else b""
            if len(frame) <= self._limit and (not self._is_agent or frame.isascii()):
                if not self.judge.admit_if_alike(frame):
                    frame = _ordinary_event(frame)
                    if frame and not self.judge.admit(frame):
                        return []
                if frame:
                    self._last = frame
                    return [frame]
        return self._push_any(chunk)

    def finish(self) -> list[bytes]:
        """Return a last frame that lacks its blank line, and take the verdict.

        Call it only after a clean end: after a dropped connection, what is left is a fragment.
        """
        events: list[bytes] = []
        self._between_events = False
        if self.fault is not None:
            return events
        cut = Cut.NONE
        for last in self._framer.finish():
            for frame in self._mended(last):
                cut = self._find_cut(frame)
                # A fragment without data may still be the source's last words.
                if cut is Cut.NONE or fields_of(frame).data is None:
                    self._take(frame, events)
        verdict = self.judge.fault(cut) or _relayed_failure(self._last)
        self._fail(self._explain(verdict))
        return events

    def _fail(self, fault: Fault | None) -> None:
        """The first fault stands."""
        self.fault = self.fault or fault

    def _push_any(self, chunk: Chunk) -> list[bytes]:
        events: list[bytes] = []
        for start in range(0, len(chunk), _PIECE_BYTES):
            if self.fault is not None:
                break
            try:
                self._take_all(self._framer.push(chunk[start : start + _PIECE_BYTES]), events)
            except EventTooLarge as error:
                self._take_all(error.events, events)
                self._fail(Fault("stream_failed", _TOO_LARGE, str(error)))
        self._between_events = (
            bytes(chunk[-3:]).endswith((b"\n\n", b"\n\r\n"))
            and self.own_ids is not None
            and self.fault is None
            and not (self._retry or self._text)
        )
        return events

    def _take_all(self, frames: list[bytes], events: list[bytes]) -> None:
        if len(frames) > 1 and _only_comments(b"\n".join(frames)):
            return
        for frame in frames:
            event = _ordinary_event(frame)
            # The first event's id must be looked at.
            if event and (self.own_ids is not None or len(event) == len(frame)):
                self._keep(event, events)
            elif not _only_comments(frame):
                for part in self._mended(frame):
                    self._take(part, events)

    def _mended(self, frame: bytes) -> list[bytes]:
        """What a frame of an answer was meant as. Any other keeps the standard's rules."""
        judge = self.judge
        mended = mend(frame) if judge.watching else frame
        if mended == frame:
            return [frame]
        frames = mended.split(b"\n\n")
        if judge.format is not PLAIN or any(_opens_answer(part) for part in frames):
            return frames
        return [frame]

    def _take(self, frame: bytes, events: list[bytes]) -> None:
        kept, text = _sort_lines(frame)
        if self.own_ids is None and not self._saw_id:
            self._saw_id = frame.find(b"id:") >= 0 and _ID_LINE.search(frame) is not None
        if _has_data(kept):
            self._keep(kept, events)
        elif (retry := fields_of(kept).retry) is not None:
            self._retry = b"retry: %d\n" % retry

        if not text or self.fault is not None:
            return
        # Clients skip both kinds of error, and would take the failed answer for a whole one.
        if report := _ERROR_LINE.search(text):
            self.fault = upstream_error(error_message(report[1]))
        elif is_error_body(text):
            self.fault = upstream_error(error_message(text))
        elif not _has_data(kept):
            self._text += text[: EXPLAINED_BYTES - len(self._text)]

    def _keep(self, frame: bytes, events: list[bytes]) -> None:
        if self.fault is not None:
            return
        if self._is_agent and not frame.isascii():
            try:
                # The A2A SDK's client would cut the JSON at a Unicode line separator.
                frame = encode_json(Raw(frame))
            except InvalidPayload:
                self.fault = Fault("stream_failed", _NOT_UTF8, "an event's data is not valid UTF-8")
                return
        if self.own_ids is None:
            self.own_ids = self._saw_id
        if self.judge.admit(frame):
            events.append(self._retry + frame)
            self._retry, self._text, self._last = b"", b"", frame

    def _find_cut(self, frame: bytes) -> Cut:
        """Whether the frame at which an answer stopped is a fragment. Of others, nobody knows."""
        if not self.judge.is_answer:
            return Cut.NONE
        return find_cut(frame) if frame.count(b"\n") < MAX_EVENT_LINES else Cut.IN_FRAME

    def _explain(self, fault: Fault | None) -> Fault | None:
        """The judge's verdict, unless the source ended with words of its own."""
        text = self._text.strip()
        if text and self.own_ids is None:
            return _in_upstreams_words(text, explain_body(text))
        # A gateway may say why it breaks off. Shorter text is a field's name, cut.
        if fault is not None and not fault.logged and len(text) > len("event"):
            return _in_upstreams_words(text, fault.cause)
        return fault


def _ordinary_event(frame: bytes) -> bytes:
    """An ordinary frame without its id, and nothing for any other."""
    if LF not in frame and frame.startswith(b"data:"):
        return frame
    match = _ORDINARY.fullmatch(frame)
    return match[1] if match else b""


def _only_comments(lines: bytes) -> bool:
    """Whether all lines are comments, and none has an event glued to it."""
    return lines[0] == _COLON and lines.count(b"\n:") == lines.count(b"\n") and b"data" not in lines


def _has_data(kept: bytes) -> bool:
    return kept.startswith(b"data") or b"\ndata" in kept


def _sort_lines(frame: bytes) -> tuple[bytes, bytes]:
    """The lines that a log keeps; and, each after an LF, those that are no comment or id."""
    kept: list[bytes] = []
    others: list[bytes] = []
    start = 0
    while start < len(frame):
        end = frame.find(b"\n", start + _PIECE_BYTES)
        end = len(frame) if end < 0 else end
        piece = b"\n" + frame[start:end]
        lines = piece.count(b"\n")
        if piece.count(b"\ndata:") == lines:
            kept.append(piece)
        elif piece.count(b"\n:") != lines:
            kept.append(b"".join(_KEPT_LINE.findall(piece)))
            others.append(b"".join(_OTHER_LINE.findall(piece)))
        start = end + 1
    return b"".join(kept)[1:], b"".join(others)


def _opens_answer(frame: bytes) -> bool:
    payload = fields_of(frame).data or b""
    return kind_by_signature(payload) is not None or is_empty_chat_chunk(payload)


def _relayed_failure(last: bytes) -> Fault | None:
    """The fault of a stream that came from midstream, and ends with its error."""
    if not last.startswith(b"event: error\n"):
        return None
    match json_or_none(fields_of(last).data or b""):
        case {"error": {"type": str(type), "message": str(message)}} if type in _ENDING_ERRORS:
            return logged_error(message)
    return None


def _in_upstreams_words(text: bytes, cause: str) -> Fault:
    """The fault of a source that sent `text` instead of events."""
    if is_error_body(text):
        return upstream_error(error_message(text))
    words = text.decode(errors="replace")
    if "\0" in words:
        words = cause  # It is compressed, or UTF-16.
    elif text.startswith((b"{", b"[")):
        words = f"The upstream sent JSON instead of events: {words}"
    return Fault("upstream_error", words[:MAX_MESSAGE_LENGTH], cause)
