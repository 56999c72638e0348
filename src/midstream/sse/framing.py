"""Cut a stream of bytes into frames: the groups of lines between blank lines.

A frame is not empty, its lines are joined by LF, and it has no newline at either end.

Each chunk has its line endings turned into LF, and is cut after its last blank line. What comes
before the cut, with what earlier chunks left over, is a run: any number of whole frames, each with
its blank line. What comes after it is the tail, which waits for the next chunk and is not searched
again, so time is linear however the stream was cut.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Final, Generic, NoReturn, TypeAlias, TypeVar

from midstream.errors import EventTooLarge, MidstreamError
from midstream.sse.compiling import mypyc_attr

Chunk: TypeAlias = bytes | bytearray | memoryview
T = TypeVar("T")

# Generous, because a generated image arrives as one event.
MAX_EVENT_BYTES: Final = 64 * 1024 * 1024

# Looking for an integer in bytes is several times faster than looking for one-byte bytes.
LF: Final = 0x0A
CR: Final = 0x0D

# Ends any frame: the first newline may only complete a CRLF, and the second only end a line.
FRAME_CLOSER: Final = b"\n\n\n"

_BOM: Final = b"\xef\xbb\xbf"

# A shorter piece of the tail is added to, or tiny chunks would take many times their size.
_SMALL_PIECE: Final = 256

# Faster than `bytes.split`, as long as the pattern opens with two literal bytes.
_split_at_blank_lines: Final = re.compile(b"\n\n\n*").split

# Compiled code would look these methods up at each call.
_replace: Final = bytes.replace
_rfind: Final = bytes.rfind


def normalise_newlines(text: bytes) -> bytes:
    """Turn every CRLF and CR into LF."""
    # Replacing single bytes is so much faster that it pays to guess CRLF throughout, and check.
    guess = _replace(text, b"\r", b"")
    if _replace(guess, b"\n", b"\r\n") == text:
        return guess
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def split_run(run: bytes) -> list[bytes]:
    frames = run.strip(b"\n")
    if LF in frames and frames.find(b"\n\n") >= 0:
        return _split_at_blank_lines(frames)
    return [frames] if frames else []


@mypyc_attr(serializable=True)
class BaseFramer(Generic[T]):
    """Gathers chunks into runs, and has a subclass convert each run to results."""

    # The limit comes from users, and compiled code would refuse `1e6` or `math.inf` as an `int`.
    def __init__(self, max_event_bytes: Any = MAX_EVENT_BYTES) -> None:
        if max_event_bytes < 1:
            raise ValueError(f"max_event_bytes must be at least 1, not {max_event_bytes}")
        self.limit = int(min(max_event_bytes, sys.maxsize))
        # In pieces, none of them empty, so that a huge frame is copied only once.
        self._tail: list[bytes] = []
        self._tail_size = 0
        # The stream's first bytes, for as long as they could be the start of a BOM.
        self._opening: bytes | None = b""
        self._after_cr = False
        self._failure: tuple[type[MidstreamError], str] | None = None

    @property
    def tail(self) -> bytes:
        """A copy of the unfinished frame. It ends with LF if its last line is complete."""
        return self._opening or b"".join(self._tail)

    def push(self, chunk: Chunk) -> list[T]:
        """Take the next bytes of the stream, cut anywhere, and return what they complete.

        An error carries what this call completed before the fault as its `events`, and every later
        call raises it again.
        """
        if self._failure is not None:
            kind, message = self._failure
            raise kind(message)
        text = chunk if type(chunk) is bytes else _to_bytes(chunk)
        if self._opening is not None:
            text = self._without_bom(self._opening + text)
        if self._after_cr or CR in text:
            text = self._without_cr(text)

        # Live streams arrive a frame at a time, and then there is nothing to cut or join.
        held = self._tail_size
        run = text if held == 0 and text.endswith(b"\n\n") else self._gather(text)
        if held + len(text) > self.limit:
            self._enforce_limit(run)
        return self._convert(run) if len(run) > 0 else []

    def push_lazily(self, chunk: Chunk) -> Iterable[T]:
        """As `push`, but an error is raised by iterating past the results that came before it."""
        try:
            return self.push(chunk)
        except MidstreamError as error:
            return events_then(error)

    def finish(self) -> list[T]:
        """Return what the stream left without a closing blank line. Raises as `push` does."""
        return self.push(FRAME_CLOSER)

    def _convert(self, run: bytes) -> list[T]:
        raise NotImplementedError

    def _without_bom(self, opening: bytes) -> bytes:
        if len(opening) < len(_BOM) and _BOM.startswith(opening):
            self._opening = opening
            return b""
        self._opening = None
        return opening.removeprefix(_BOM)

    def _without_cr(self, text: bytes) -> bytes:
        """A CR ends its line at once, so an LF that follows it in the next chunk is dropped."""
        if not text:
            return text
        completes_crlf = self._after_cr and text[0] == LF
        self._after_cr = text[-1] == CR
        return normalise_newlines(text[1:] if completes_crlf else text)

    def _gather(self, text: bytes) -> bytes:
        """The run that `text` completes, if any. What follows it is kept as the tail."""
        tail = self._tail
        if LF in text and (cut := self._end_of_run(text)) > 0:
            tail.append(text[:cut])
            self._tail = [text[cut:]] if cut < len(text) else []
            self._tail_size = len(text) - cut
            return b"".join(tail)
        if tail and len(tail[-1]) < _SMALL_PIECE:
            tail[-1] += text
        elif text:
            tail.append(text)
        self._tail_size += len(text)
        return b""

    def _end_of_run(self, text: bytes) -> int:
        """The offset after the last blank line in `text`, or 0 if it has none."""
        # It is nearly always close to the last LF, and one byte is found much faster than two.
        last = _rfind(text, LF)
        if last > 0 and text[last - 1] == LF:
            return last + 1
        if (blank_line := text.rfind(b"\n\n", 0, last)) >= 0:
            return blank_line + 2
        return 1 if text[0] == LF and not self._is_within_line() else 0

    def _is_within_line(self) -> bool:
        return self._tail_size > 0 and self._tail[-1][-1] != LF

    def _enforce_limit(self, run: bytes) -> None:
        frames = split_run(run)
        # The LF that ends a frame's last line does not count.
        unfinished = self._tail_size if self._is_within_line() else self._tail_size - 1
        sizes = [*map(len, frames), unfinished]
        for index, size in enumerate(sizes):
            if size > self.limit:
                error = EventTooLarge(f"an event is larger than the limit of {self.limit} bytes")
                self._fail(error, b"\n\n".join(frames[:index]))

    def _fail(self, error: MidstreamError, sound_frames: bytes) -> NoReturn:
        """Raise `error` with the results of the frames before the fault, and stay failed."""
        error.events = self._convert(sound_frames + b"\n\n")
        self._failure = type(error), str(error)
        self._tail, self._tail_size = [], 0
        raise error from None


class Framer(BaseFramer[bytes]):
    """Turns chunks into undecoded frames. A frame longer than the limit raises `EventTooLarge`."""

    def _convert(self, run: bytes) -> list[bytes]:
        return split_run(run)


def events_then(error: MidstreamError) -> Iterator[Any]:
    yield from error.events
    raise error


def _to_bytes(chunk: Chunk) -> bytes:
    try:
        return bytes(memoryview(chunk))
    except TypeError:
        raise TypeError(
            f"a chunk of an event stream must be bytes, not {type(chunk).__name__}"
        ) from None
