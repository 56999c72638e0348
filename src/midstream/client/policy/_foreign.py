"""Trackers for the streams of servers that are not midstream."""

import re
from urllib.parse import quote, urlsplit

from midstream.client.policy._endings import EndingGuard, is_last_frame
from midstream.client.policy._messages import LONGEST_WAIT, Outcome, RequestHead, with_query
from midstream.client.policy._retries import PolicyOptions
from midstream.client.policy._trackers import BodyTracker, join_frames
from midstream.errors import EventTooLarge, StreamTruncated
from midstream.sse.fields import frame_payload, parse_frame
from midstream.sse.framing import normalise_newlines
from midstream.sse.payloads import DONE, json_or_none

# Keeps a server that sends no `retry` and has nothing new from being asked in a tight loop.
DEFAULT_RETRY = 1.0
# After so many clean and empty answers in a row, a background response has no more to give.
MAX_EMPTY_ANSWERS = 3
# A stream with so much in whole frames before its first event is taken for no background response.
MAX_HELD_BYTES = 1 << 20

_OPENAI_TYPES = ("response.", "keepalive")
# The SDKs put these below any base URL, Azure's included.
_RESPONSES_PATHS = {"POST": re.compile(r"/responses/?$"), "GET": re.compile(r"/responses/[^/]+$")}


class PassingTracker(BodyTracker):
    """In a stream that cannot be resumed. Its bytes pass as they come, and its end is judged.

    Half a frame may pass too: no reader takes it for an event before a blank line or a clean end.
    """

    def __init__(self, request: RequestHead, options: PolicyOptions, outcome: Outcome) -> None:
        super().__init__(request, options)
        self._guard = EndingGuard(outcome, options.max_event_bytes)
        self._guard.watching = options.check_endings

    def feed(self, chunk: bytes) -> bytes:
        if not self._guard.watching:
            return chunk
        try:
            frames = self._framer.push(chunk)
        except EventTooLarge as error:
            error.events = [chunk]
            raise
        count = self._guard.admit(frames)
        if self._guard.error:
            self._guard.check(chunk if count == len(frames) else _before(chunk, frames, count))
        return chunk

    def ending(self, clean: bool) -> bytes | None:
        if not clean:
            return None
        self._guard.finish(self.tail)
        return b""


def _before(chunk: bytes, frames: list[bytes], index: int) -> bytes:
    """The part of a chunk before one of the frames that it completes."""
    if index == 0:
        return b""
    text = normalise_newlines(chunk)
    return text[: text.find(b"\n" + frames[index] + b"\n\n") + 1]


def may_be_background(request: RequestHead) -> bool:
    path = _RESPONSES_PATHS.get(request.method)
    return path is not None and path.search(urlsplit(request.url).path) is not None


class BackgroundTracker(BodyTracker):
    """In an OpenAI background response, whose events the provider keeps by `sequence_number`.

    The first event says whether it is one. Until then the bytes are held, and if it is not, they
    and all the rest go to `otherwise`.
    """

    def __init__(
        self, request: RequestHead, options: PolicyOptions, otherwise: BodyTracker
    ) -> None:
        super().__init__(request, options)
        self._otherwise = otherwise
        self._url: str | None = None
        self._held: bytearray | None = bytearray()
        self._last_frame = self._last_numbered = b""
        self._seam: int | None = None
        self._empty_answers = 0

    @property
    def last_id(self) -> bytes:
        number = _sequence_number(self._last_numbered)
        return b"" if number is None else b"%d" % number

    def feed(self, chunk: bytes) -> bytes:
        if self._url:
            return super().feed(chunk)
        if self._held is None:
            return self._otherwise.feed(chunk)
        self._held += chunk
        frames = self._framer.push(chunk)
        first = next(filter(None, map(frame_payload, frames)), None)
        if first is None and not (frames and len(self._held) > MAX_HELD_BYTES):
            return b""
        held, self._held = bytes(self._held), None
        self._url = _url_of_events(self._request, first) if first else None
        return self._pass(frames) if self._url else self._otherwise.feed(held)

    def ending(self, clean: bool) -> bytes | None:
        if not self._url:
            held = self._otherwise.feed(bytes(self._held or b""))
            ending = self._otherwise.ending(clean)
            return None if ending is None else held + ending
        if is_last_frame(self._last_frame):
            return b""
        if clean and is_last_frame(self.tail.rstrip(b"\n")) and frame_payload(self.tail) != DONE:
            return self.tail
        is_empty = clean and not (self.advanced or self.tail)
        self._empty_answers = self._empty_answers + 1 if is_empty else 0
        if self._empty_answers == MAX_EMPTY_ANSWERS:
            raise StreamTruncated("the background response has no more events, and is not whole")
        return None

    def resume(self) -> RequestHead | None:
        if not self._url:
            return None
        cursor = {"starting_after": self.last_id.decode()} if self.last_id else {}
        return self._request.follow_up("GET", with_query(self._url, stream="true", **cursor))

    def reconnect(self) -> None:
        super().reconnect()
        self._seam = _sequence_number(self._last_numbered)

    def _pass(self, frames: list[bytes]) -> bytes:
        events = [frame for frame in frames if self._is_new_event(frame)]
        self.advanced |= bool(events)
        return join_frames(events)

    def _is_new_event(self, frame: bytes) -> bool:
        if frame.find(b'"sequence_number"') >= 0:
            if self._seam is not None and (number := _sequence_number(frame)) is not None:
                if number <= self._seam:
                    return False
                if number > self._seam + 1:
                    raise self.give_up(f"the server went from event {self._seam} to event {number}")
                self._seam = None
            self._last_numbered = frame
        elif (frame_payload(frame) or DONE).strip() == DONE:
            return False  # A gateway's own end mark would stop the SDK at a cut.
        self._last_frame = frame
        return True


def _url_of_events(request: RequestHead, first_payload: bytes) -> str | None:
    """Where the provider has this stream's events, if it is a background response."""
    match request.method, json_or_none(first_payload):
        case "POST", {"response": {"background": True, "id": str(name)}, "sequence_number": int()}:
            url = urlsplit(request.url)
            path = f"{url.path.rstrip('/')}/{quote(name, safe='', errors='replace')}"
            return url._replace(path=path).geturl()
        # No other kind of response can be streamed by a GET.
        case "GET", {"type": str(name), "sequence_number": int()} if name.startswith(_OPENAI_TYPES):
            return request.url
    return None


def _sequence_number(frame: bytes) -> int | None:
    match json_or_none(frame_payload(frame) or b""):
        case {"sequence_number": int(number)}:
            return number
    return None


class BrowserTracker(BodyTracker):
    """In any other server's stream, by the rules of `EventSource`."""

    def __init__(
        self, request: RequestHead, options: PolicyOptions, outcome: Outcome, follow: bool
    ) -> None:
        super().__init__(request, options)
        self._follow = follow
        self._retry: float | None = None
        self._last_id = self._id_when_connected = request.header("last-event-id")
        self._guard = EndingGuard(outcome, options.max_event_bytes)
        # Neither a feed nor the rest of a stream is one whole answer.
        self._guard.watching = options.check_endings and not follow and not self._last_id

    @property
    def last_id(self) -> bytes:
        return self._last_id

    def ending(self, clean: bool) -> bytes | None:
        if self._follow or not clean:
            return None
        self._guard.finish(self.tail)
        return self.tail

    def resume(self) -> RequestHead:
        return self._get_after_last_id(self._request.url)

    def reconnect(self) -> None:
        super().reconnect()
        self._id_when_connected = self._last_id

    def least_delay(self, clean: bool) -> float:
        # Unlike an id, `retry` counts as soon as its line ends.
        self._note_retry(parse_frame(self.tail.rpartition(b"\n")[0]).retry)
        if self._retry is not None:
            return self._retry
        return DEFAULT_RETRY if clean or self._last_id == self._id_when_connected else 0.0

    def _pass(self, frames: list[bytes]) -> bytes:
        self.advanced = True
        if self._guard.watching:
            self._guard.check(join_frames(frames[: self._guard.admit(frames)]))
        whole = join_frames(frames)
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
