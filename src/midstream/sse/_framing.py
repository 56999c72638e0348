"""Cut a stream of bytes into frames: the runs of lines between blank lines."""

from codecs import BOM_UTF8
from typing import TypeAlias

from midstream.errors import EventTooLarge, MidstreamError

Chunk: TypeAlias = bytes | bytearray | memoryview

# Generous, because a generated image arrives as one event.
MAX_EVENT_BYTES = 64 * 1024 * 1024

# Looking for an integer in bytes is several times faster than looking for one-byte bytes.
LF = ord("\n")
CR = ord("\r")


def normalise_newlines(text: bytes) -> bytes:
    """Turn every CRLF and CR into LF."""
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


class Framer:
    """Finds frames, however the bytes were cut, without looking at any byte twice.

    A frame is not empty, its lines are joined by LF, and it has no newline at either end. The
    limit applies to its length in that form.
    """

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

    def push(self, chunk: Chunk) -> list[bytes]:
        """Return the frames that `chunk` completes."""
        if type(chunk) is not bytes or not self._steady:
            chunk = self._prepare(chunk)
        if CR in chunk:
            if chunk[-1] == CR:
                self._after_cr, self._steady = True, False
            chunk = normalise_newlines(chunk)

        tail = self._tail
        if tail and tail[-1] == LF and chunk.startswith(b"\n"):
            del tail[-1]
            chunk = b"\n" + chunk
        may_overflow = len(tail) + len(chunk) > self._limit
        frames = chunk.split(b"\n\n")
        rest = frames.pop()
        if frames:
            if tail:
                frames[0] = b"".join((tail, frames[0]))
                tail.clear()
            # Spare blank lines leave pieces that are empty or start with LF, and those sort first.
            if min(frames) < b"\x0b":
                frames = [frame for piece in frames if (frame := piece.lstrip(b"\n"))]
        if rest:
            tail += rest if tail else rest.lstrip(b"\n")
        if may_overflow:
            self._enforce_limit(frames)
        return frames

    def finish(self) -> list[bytes]:
        """Return the last frame if it lacks its blank line."""
        return self.push(b"\n\n\n")

    def fail(self, error: MidstreamError) -> None:
        """Drop the unfinished frame, and answer every later call with an error like this one."""
        self._failure = type(error), str(error)
        self._steady = False
        self._tail.clear()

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

    def _enforce_limit(self, frames: list[bytes]) -> None:
        sizes = [*map(len, frames), len(self._tail) - self._tail.endswith(b"\n")]
        for index, size in enumerate(sizes):
            if size > self._limit:
                error = EventTooLarge(f"an event is larger than the limit of {self._limit} bytes")
                error.events = frames[:index]
                self.fail(error)
                raise error


def _to_bytes(chunk: Chunk) -> bytes:
    try:
        return bytes(memoryview(chunk))
    except TypeError:
        raise TypeError(
            f"a chunk of an event stream must be bytes, not {type(chunk).__name__}"
        ) from None
