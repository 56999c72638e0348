"""Cut a stream of bytes into frames: the groups of lines between blank lines.

A frame is not empty, its lines are joined by LF, and it has no newline at either end. A run is any
number of whole frames with the blank lines still between them, and perhaps newlines at its ends.
"""

import re
from codecs import BOM_UTF8
from typing import Generic, NoReturn, TypeAlias, TypeVar

from midstream.errors import EventTooLarge, MidstreamError

Chunk: TypeAlias = bytes | bytearray | memoryview
T = TypeVar("T")

# Generous, because a generated image arrives as one event.
MAX_EVENT_BYTES = 64 * 1024 * 1024

# Looking for an integer in bytes is several times faster than looking for one-byte bytes.
LF = ord("\n")
CR = ord("\r")

# A shorter run is most likely a single frame, since live streams arrive a frame at a time.
SHORT_RUN = 512

# Faster than `bytes.split`, as long as the pattern opens with two literal bytes.
_split_at_blank_lines = re.compile(b"\n\n\n*").split


def normalise_newlines(text: bytes) -> bytes:
    """Turn every CRLF and CR into LF."""
    # Replacing single bytes is so much faster that it pays to guess CRLF throughout, and check.
    guess = text.replace(b"\r", b"")
    if guess.replace(b"\n", b"\r\n") == text:
        return guess
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def split_run(run: bytes) -> list[bytes]:
    run = run.strip(b"\n")
    if len(run) < SHORT_RUN and run.rfind(b"\n\n") < 0:
        return [run] if run else []
    return _split_at_blank_lines(run) if run else []


class BaseFramer(Generic[T]):
    """Gathers chunks into runs, in linear time, and has a subclass convert each run to results."""

    __slots__ = ("_after_cr", "_failure", "_limit", "_opening", "_steady", "_tail")

    def __init__(self, max_event_bytes: int = MAX_EVENT_BYTES) -> None:
        if max_event_bytes < 1:
            raise ValueError(f"max_event_bytes must be at least 1, not {max_event_bytes}")
        self._limit = max_event_bytes
        self._tail = bytearray()
        # The stream's first bytes, for as long as they could be the start of a BOM.
        self._opening: bytes | None = b""
        self._after_cr = False
        self._failure: tuple[type[MidstreamError], str] | None = None
        # False while one of the three above bears on the next chunk.
        self._steady = False

    @property
    def tail(self) -> bytes:
        """A copy of the unfinished frame. It ends with LF if its last line is complete."""
        return self._opening or bytes(self._tail)

    def push(self, chunk: Chunk) -> list[T]:
        """Take the next bytes of the stream, cut anywhere, and return what they complete.

        An error carries what this call completed before the fault as its `events`, and every later
        call raises it again.
        """
        run = self._gather(chunk)
        return self._convert(run) if run else []

    def finish(self) -> list[T]:
        """Return what the stream left without a closing blank line. Raises as `push` does.

        Call it only after a clean end: after a dropped connection, what is left is a fragment.
        """
        # The first newline may only complete a CRLF.
        return self.push(b"\n\n\n")

    def _convert(self, run: bytes) -> list[T]:
        """The results in a run, which is not empty."""
        raise NotImplementedError

    def _gather(self, chunk: Chunk) -> bytes:
        """The run that `chunk` completes. What follows it is kept as the tail."""
        if type(chunk) is not bytes or not self._steady:
            chunk = self._prepare(chunk)
        if CR in chunk:
            if chunk[-1] == CR:
                self._after_cr, self._steady = True, False
            chunk = normalise_newlines(chunk)

        tail = self._tail
        if LF not in chunk:
            tail += chunk
            if len(tail) > self._limit:
                self._enforce_limit(b"")
            return b""
        if not tail:
            run = chunk.removesuffix(b"\n\n")
            if run != chunk and len(run) <= self._limit:
                return run
        elif chunk[0] == LF == tail[-1]:
            # The blank line straddles the cut.
            del tail[-1]
            chunk = b"\n" + chunk

        run, blank_line, rest = chunk.rpartition(b"\n\n")
        if blank_line:
            run = b"".join((tail, run))
            tail.clear()
        elif not tail:
            rest = rest.removeprefix(b"\n")
        tail += rest
        if len(run) + len(tail) > self._limit:
            self._enforce_limit(run)
        return run

    def _prepare(self, chunk: Chunk) -> bytes:
        """Make `chunk` plain bytes, without a BOM or the second half of a CRLF."""
        if self._failure:
            kind, message = self._failure
            raise kind(message)
        if type(chunk) is not bytes:
            chunk = _to_bytes(chunk)
        if self._opening is not None:
            chunk = self._opening + chunk
            if len(chunk) < len(BOM_UTF8) and BOM_UTF8.startswith(chunk):
                self._opening = chunk
                return b""
            self._opening = None
            chunk = chunk.removeprefix(BOM_UTF8)
        if self._after_cr and chunk:
            self._after_cr = False
            chunk = chunk.removeprefix(b"\n")
        self._steady = not self._after_cr
        return chunk

    def _enforce_limit(self, run: bytes) -> None:
        frames = split_run(run)
        sizes = [*map(len, frames), len(self._tail) - self._tail.endswith(b"\n")]
        for index, size in enumerate(sizes):
            if size > self._limit:
                error = EventTooLarge(f"an event is larger than the limit of {self._limit} bytes")
                self._fail(error, b"\n\n".join(frames[:index]))

    def _fail(self, error: MidstreamError, sound_run: bytes) -> NoReturn:
        """Raise `error` with the results of the run before the fault, and stay failed."""
        error.events = self._convert(sound_run) if sound_run else []
        self._failure = type(error), str(error)
        self._steady = False
        self._tail.clear()
        raise error from None


class Framer(BaseFramer[bytes]):
    """Turns chunks into undecoded frames. A frame longer than the limit raises `EventTooLarge`."""

    __slots__ = ()

    def _convert(self, run: bytes) -> list[bytes]:
        return split_run(run) if LF in run else [run]


def _to_bytes(chunk: Chunk) -> bytes:
    try:
        return bytes(memoryview(chunk))
    except TypeError:
        raise TypeError(
            f"a chunk of an event stream must be bytes, not {type(chunk).__name__}"
        ) from None
