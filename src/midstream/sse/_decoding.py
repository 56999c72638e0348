"""Turn a stream of bytes into events, or into frames of text."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import Any, Generic, Literal, NoReturn, TypeAlias, TypeVar

from msgspec import Struct

from midstream.errors import EventTooLarge, InvalidUtf8, MidstreamError
from midstream.sse._fields import parse_frame
from midstream.sse._framing import MAX_EVENT_BYTES, Chunk, Framer

Errors: TypeAlias = Literal["strict", "replace"]
T = TypeVar("T")


class Event(Struct, frozen=True, gc=False):
    """One event, with the fields of its own block and `None` for those that the block lacks.

    A browser calls an event without a name "message", and gives one without an id the last id of
    the stream, which is `Decoder.last_event_id`.
    """

    data: str
    event: str | None = None
    id: str | None = None


class _TextDecoder(Generic[T]):
    """Frames a stream, has a subclass convert the frames, and keeps results across errors."""

    __slots__ = ("_errors", "_framer")

    def __init__(
        self, *, errors: Errors = "strict", max_event_bytes: int = MAX_EVENT_BYTES
    ) -> None:
        if errors not in ("strict", "replace"):
            raise ValueError(f"errors must be 'strict' or 'replace', not {errors!r}")
        self._errors = errors
        self._framer = Framer(max_event_bytes)

    def push(self, chunk: Chunk) -> list[T]:
        """Take the next bytes of the stream, cut anywhere, and return what they complete.

        Raises `InvalidUtf8` or `EventTooLarge`, whose `events` holds what this call completed
        before the fault. Every later call raises the same error.
        """
        try:
            frames = self._framer.push(chunk)
        except EventTooLarge as error:
            error.events = self._convert(error.events)
            raise
        return self._convert(frames) if frames else []

    def finish(self) -> list[T]:
        """Return what the stream left without a closing blank line. Raises as `push` does.

        Call it only after a clean end: after a dropped connection, what is left is a fragment.
        """
        return self.push(b"\n\n\n")

    def _convert(self, frames: list[bytes]) -> list[T]:
        raise NotImplementedError

    def _refuse(self, cause: UnicodeDecodeError, completed: list[Any]) -> NoReturn:
        error = InvalidUtf8(f"an event is not valid UTF-8: {cause.reason} at byte {cause.start}")
        error.events = completed
        self._framer.fail(error)
        raise error from None


class FrameDecoder(_TextDecoder[str]):
    """Turns bytes into raw frames: comments included, lines joined by LF, no blank line.

    It takes the options of `Decoder`.
    """

    __slots__ = ()

    def _convert(self, frames: list[bytes]) -> list[str]:
        texts = []
        try:
            for frame in frames:
                texts.append(frame.decode("utf-8", self._errors))
        except UnicodeDecodeError as cause:
            self._refuse(cause, texts)
        return texts


class Decoder(_TextDecoder[Event]):
    """Turns bytes into events as a browser does, however the bytes were cut.

    With `errors="replace"`, invalid UTF-8 becomes U+FFFD instead of raising `InvalidUtf8`. A block
    longer than `max_event_bytes` raises `EventTooLarge`. `last_event_id` is the value to send as
    `Last-Event-ID` when reconnecting; it is `""` until a complete block sets it.
    """

    __slots__ = ("_retry", "last_event_id")

    def __init__(
        self, *, errors: Errors = "strict", max_event_bytes: int = MAX_EVENT_BYTES
    ) -> None:
        super().__init__(errors=errors, max_event_bytes=max_event_bytes)
        self.last_event_id = ""
        self._retry: int | None = None

    @property
    def retry(self) -> int | None:
        """The milliseconds that the server asks clients to wait before reconnecting, if any."""
        # Unlike an id, it counts as soon as its line ends, even if its block never does.
        pending = parse_frame(self._framer.tail.rpartition(b"\n")[0]).retry
        return self._retry if pending is None else pending

    def _convert(self, frames: list[bytes]) -> list[Event]:
        events = []
        try:
            for frame in frames:
                if event := self._parse(frame.decode("utf-8", self._errors)):
                    events.append(event)
        except UnicodeDecodeError as cause:
            self._refuse(cause, events)
        return events

    def _parse(self, frame: str) -> Event | None:
        fields = parse_frame(frame.encode())
        id = None
        if fields.id is not None:
            self.last_event_id = id = fields.id.decode()
        if fields.retry is not None:
            self._retry = fields.retry
        if fields.data is None:
            return None
        name = None if fields.event is None else fields.event.decode()
        return Event(fields.data.decode(), name, id)


def decode(
    chunks: Iterable[Chunk], *, errors: Errors = "strict", max_event_bytes: int = MAX_EVENT_BYTES
) -> Iterator[Event]:
    """Iterate the events in `chunks`, with the options and errors of `Decoder`.

    All events before a fault are yielded before it is raised. A last event without its blank line
    is yielded only if `chunks` ends without an exception.
    """
    decoder = Decoder(errors=errors, max_event_bytes=max_event_bytes)
    for chunk in chunks:
        try:
            events = decoder.push(chunk)
        except MidstreamError as error:
            yield from error.events
            raise
        yield from events
    yield from decoder.finish()


async def adecode(
    chunks: AsyncIterable[Chunk],
    *,
    errors: Errors = "strict",
    max_event_bytes: int = MAX_EVENT_BYTES,
) -> AsyncIterator[Event]:
    """`decode` for an async iterable."""
    decoder = Decoder(errors=errors, max_event_bytes=max_event_bytes)
    async for chunk in chunks:
        try:
            events = decoder.push(chunk)
        except MidstreamError as error:
            for event in error.events:
                yield event
            raise
        for event in events:
            yield event
    for event in decoder.finish():
        yield event
