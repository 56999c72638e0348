"""Turn a stream of bytes into events, or into frames of text."""

import re
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import Literal, TypeAlias

from msgspec import Struct

from midstream.errors import InvalidUtf8, MidstreamError
from midstream.sse.fields import parse_frame
from midstream.sse.framing import (
    LF,
    MAX_EVENT_BYTES,
    SHORT_RUN,
    BaseFramer,
    Chunk,
    T,
    split_run,
)

Errors: TypeAlias = Literal["strict", "replace"]

_D, _E, _I = b"dei"
_find_field_line = re.compile(b"\n[^:\n]").search


class Event(Struct, frozen=True, gc=False):
    """One event, with the fields of its own block and `None` for those that the block lacks.

    A browser calls an event without a name "message", and gives one without an id the last id of
    the stream, which is `Decoder.last_event_id`.
    """

    data: str
    event: str | None = None
    id: str | None = None


class _TextDecoder(BaseFramer[T]):
    __slots__ = ("_errors",)

    def __init__(
        self, *, errors: Errors = "strict", max_event_bytes: int = MAX_EVENT_BYTES
    ) -> None:
        if errors not in ("strict", "replace"):
            raise ValueError(f"errors must be 'strict' or 'replace', not {errors!r}")
        super().__init__(max_event_bytes)
        self._errors = errors

    def _convert_invalid(self, run: bytes) -> list[T]:
        """Repair or refuse a run that is not valid UTF-8."""
        try:
            repaired = run.decode(errors=self._errors).encode()
        except UnicodeDecodeError as cause:
            sound_run, _, start_of_frame = run[: cause.start].rpartition(b"\n\n")
            offset = len(start_of_frame.lstrip(b"\n"))
            self._fail(InvalidUtf8(f"an event is not valid UTF-8 at its byte {offset}"), sound_run)
        return self._convert(repaired)


class FrameDecoder(_TextDecoder[str]):
    """Turns bytes into raw frames: comments included, lines joined by LF, no blank line.

    It has the options and errors of `Decoder`.
    """

    __slots__ = ()

    def _convert(self, run: bytes) -> list[str]:
        try:
            return list(map(bytes.decode, split_run(run)))
        except UnicodeDecodeError:
            return self._convert_invalid(run)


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
        pending = parse_frame(self.tail.rpartition(b"\n")[0]).retry
        return self._retry if pending is None else pending

    def _convert(self, run: bytes) -> list[Event]:
        """Take the usual shapes of frame apart directly, and hand the rest to `_convert_unusual`.

        The frames of a stream tend to open alike, so the run is cut at a blank line and the first
        frame's opening, which is faster to find than a blank line alone. A piece may then hold
        several frames, but such a piece has a newline where no shape allows one.
        """
        events: list[Event] = []
        first = run[0]
        try:
            if first == _D and (body := run.removeprefix(b"data: ")) != run:
                if LF not in body:
                    return [Event(body.decode())]
                for piece in body.split(b"\n\ndata: "):
                    if LF not in piece:
                        events.append(Event(piece.decode()))
                    elif event := self._with_more_lines(None, piece.decode()):
                        events.append(event)
                    else:
                        events += self._convert_unusual(b"data: " + piece)

            elif first == _E and (body := run.removeprefix(b"event: ")) != run:
                for piece in (body,) if len(body) < SHORT_RUN else body.split(b"\n\nevent: "):
                    name, found, data = piece.decode().partition("\ndata: ")
                    if found and "\n" not in name and "\n" not in data:
                        events.append(Event(data, name))
                    elif found and (event := self._with_more_lines(name, data)):
                        events.append(event)
                    else:
                        events += self._convert_unusual(b"event: " + piece)

            elif first == _I and (body := run.removeprefix(b"id: ")) != run:
                for piece in (body,) if len(body) < SHORT_RUN else body.split(b"\n\nid: "):
                    head, found, data = piece.decode().partition("\ndata: ")
                    id, named, name = head.partition("\nevent: ")
                    if found and not ("\n" in data or "\n" in name or "\n" in id or "\0" in id):
                        events.append(Event(data, name if named else None, id))
                        self.last_event_id = id
                    else:
                        events += self._convert_unusual(b"id: " + piece)

            else:
                return self._convert_unusual(run)
        except UnicodeDecodeError:
            return self._convert_invalid(run)
        return events

    def _with_more_lines(self, name: str | None, data: str) -> Event | None:
        """The event, if the lines too many in `name` and `data` are more data, or one last id."""
        if name and "\n" in name:
            name, _, line = name.partition("\n")
        else:
            first, _, line = data.partition("\n")
            if line[:1] == "d":
                lines = data.split("\ndata: ")
                return None if "\n" in "".join(lines) else Event("\n".join(lines), name)
            data = first
        id = line.removeprefix("id: ")
        if id == line or "\n" in id or "\0" in id or "\n" in data:
            return None
        self.last_event_id = id
        return Event(data, name, id)

    def _convert_unusual(self, run: bytes) -> list[Event]:
        """Reduce a run to single frames without leading comments, then parse those in full."""
        if not run.isascii():
            run.decode()  # Comments and unknown fields must be UTF-8 too.
        if run[0] in b":\n":
            field = _find_field_line(run)
            return self._convert(run[field.end() - 1 :]) if field else []
        if run.rfind(b"\n\n") >= 0:
            return [event for frame in split_run(run) for event in self._convert(frame)]

        fields = parse_frame(run)
        id = None
        if fields.id is not None:
            self.last_event_id = id = fields.id.decode()
        if fields.retry is not None:
            self._retry = fields.retry
        if fields.data is None:
            return []
        name = None if fields.event is None else fields.event.decode()
        return [Event(fields.data.decode(), name, id)]


def decode(
    chunks: Iterable[Chunk], *, errors: Errors = "strict", max_event_bytes: int = MAX_EVENT_BYTES
) -> Iterator[Event]:
    """Iterate the events in `chunks`, with the options and errors of `Decoder`.

    All events before a fault are yielded before it is raised. A last event without its blank line
    is yielded only if `chunks` ends without an exception.
    """
    decoder = Decoder(errors=errors, max_event_bytes=max_event_bytes)
    # `push`, taken apart to save a call for each chunk.
    gather, convert = decoder._gather, decoder._convert
    for chunk in chunks:
        try:
            if not (run := gather(chunk)):
                continue
            events = convert(run)
        except MidstreamError as error:
            yield from error.events
            raise
        for event in events:  # noqa: UP028 (faster than `yield from` on short lists)
            yield event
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
