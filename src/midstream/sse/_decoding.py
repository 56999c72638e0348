"""Turn a stream of bytes into events, or into frames of text.

These are the public faces of `_parsers`. They are never compiled, so that they keep their
docstrings and annotations, and users can subclass them.
"""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from copy import deepcopy
from itertools import chain
from typing import Any, Generic, Literal, TypeAlias, cast

from midstream.sse._parsers import EventParser, FrameParser, TextParser
from midstream.sse._records import Event
from midstream.sse.fields import parse_frame
from midstream.sse.framing import FRAME_CLOSER, MAX_EVENT_BYTES, Chunk, T

Errors: TypeAlias = Literal["strict", "replace"]


def _repairs(errors: Errors) -> bool:
    if errors not in ("strict", "replace"):
        raise ValueError(f"errors must be 'strict' or 'replace', not {errors!r}")
    return errors == "replace"


class _TextDecoder(Generic[T]):
    __slots__ = ("_parser",)
    _parser: TextParser[T]

    @property
    def tail(self) -> bytes:
        """A copy of the unfinished frame. It ends with LF if its last line is complete."""
        return self._parser.tail

    def push(self, chunk: Chunk) -> list[T]:
        """Take the next bytes of the stream, cut anywhere, and return what they complete.

        An error carries what this call completed before the fault as its `events`, and every later
        call raises it again.
        """
        return self._parser.push(chunk)

    def finish(self) -> list[T]:
        """Return what the stream left without a closing blank line. Raises as `push` does.

        Call it only after a clean end: after a dropped connection, what is left is a fragment.
        """
        return self.push(FRAME_CLOSER)

    def __getstate__(self) -> object:
        """Give even a shallow copy a parser of its own."""
        attributes, slots = cast(tuple[Any, Any], super().__getstate__())
        return attributes, {**slots, "_parser": deepcopy(self._parser)}


class FrameDecoder(_TextDecoder[str]):
    """Turns bytes into raw frames: comments included, lines joined by LF, no blank line.

    It has the options and errors of `Decoder`.
    """

    __slots__ = ()

    def __init__(
        self, *, errors: Errors = "strict", max_event_bytes: int = MAX_EVENT_BYTES
    ) -> None:
        self._parser = FrameParser(_repairs(errors), max_event_bytes)


class Decoder(_TextDecoder[Event]):
    """Turns bytes into events as a browser does, however the bytes were cut.

    With `errors="replace"`, invalid UTF-8 becomes U+FFFD instead of raising `InvalidUtf8`. A block
    longer than `max_event_bytes` raises `EventTooLarge`.
    """

    __slots__ = ()
    _parser: EventParser

    def __init__(
        self, *, errors: Errors = "strict", max_event_bytes: int = MAX_EVENT_BYTES
    ) -> None:
        self._parser = EventParser(_repairs(errors), max_event_bytes)

    @property
    def last_event_id(self) -> str:
        """What to send as `Last-Event-ID`: `""` until a complete block sets it, or you do."""
        return cast(str, self._parser.last_event_id)

    @last_event_id.setter
    def last_event_id(self, id: str) -> None:
        self._parser.last_event_id = id

    @property
    def retry(self) -> int | None:
        """The milliseconds that the server asks clients to wait before reconnecting, if any."""
        # Unlike an id, it counts as soon as its line ends, even if its block never does.
        pending = parse_frame(self.tail.rpartition(b"\n")[0]).retry
        return self._parser.retry if pending is None else pending


def decode(
    chunks: Iterable[Chunk], *, errors: Errors = "strict", max_event_bytes: int = MAX_EVENT_BYTES
) -> Iterator[Event]:
    """Iterate the events in `chunks`, with the options and errors of `Decoder`.

    All events before a fault are yielded before it is raised. A last event without its blank line
    is yielded only if `chunks` ends without an exception.
    """
    push = EventParser(_repairs(errors), max_event_bytes).push_lazily
    return chain.from_iterable(filter(None, map(push, chain(chunks, [FRAME_CLOSER]))))


async def adecode(
    chunks: AsyncIterable[Chunk],
    *,
    errors: Errors = "strict",
    max_event_bytes: int = MAX_EVENT_BYTES,
) -> AsyncIterator[Event]:
    """`decode` for an async iterable."""
    parser = EventParser(_repairs(errors), max_event_bytes)
    async for chunk in chunks:
        for event in parser.push_lazily(chunk):
            yield event
    for event in parser.finish():
        yield event
