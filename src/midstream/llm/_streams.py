"""Iterate the events of a stream of bytes."""

from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
)

from midstream.errors import MidstreamError
from midstream.llm._message import Message
from midstream.llm._reader import DialectName, Reader
from midstream.llm.events import Events, ResponsesEvent
from midstream.sse.framing import MAX_EVENT_BYTES, Chunk


class _Stream:
    _reader: Reader

    @property
    def dialect(self) -> DialectName | None:
        """The dialect that was given or detected; `None` until a payload shows it."""
        return self._reader.dialect

    @property
    def message(self) -> Message:
        """The answer in the chunks read so far. It stays readable after any error."""
        return self._reader.message

    @property
    def messages(self) -> list[Message]:
        """Every choice so far, in the order of their indexes."""
        return self._reader.messages


class EventStream(_Stream):
    """What `read` returns: an iterator of events that also has the answer so far."""

    def __init__(self, chunks: Iterable[Chunk], reader: Reader) -> None:
        self._reader = reader
        self._events = _iterate(chunks, reader)

    def __iter__(self) -> Iterator[ResponsesEvent]:
        return self._events

    def __next__(self) -> ResponsesEvent:
        return next(self._events)


class AsyncEventStream(_Stream):
    """What `aread` returns: an async iterator of events that also has the answer so far."""

    def __init__(self, chunks: AsyncIterable[Chunk], reader: Reader) -> None:
        self._reader = reader
        self._events = _aiterate(chunks, reader)

    def __aiter__(self) -> AsyncIterator[ResponsesEvent]:
        return self._events

    async def __anext__(self) -> ResponsesEvent:
        return await anext(self._events)

    async def aclose(self) -> None:
        """Stop early. The source of the chunks is the caller's to close."""
        await self._events.aclose()


def read(
    chunks: Iterable[Chunk],
    dialect: DialectName | None = None,
    *,
    max_event_bytes: int = MAX_EVENT_BYTES,
) -> EventStream:
    """Iterate the events of a model's stream, given as chunks of bytes that are cut anywhere.

    After the events that came before it, iteration raises any error of `Reader.push` or
    `Reader.finish`. An exception from `chunks` itself passes through unchanged.
    """
    return EventStream(chunks, Reader(dialect, max_event_bytes=max_event_bytes))


def aread(
    chunks: AsyncIterable[Chunk],
    dialect: DialectName | None = None,
    *,
    max_event_bytes: int = MAX_EVENT_BYTES,
) -> AsyncEventStream:
    """`read` for an async iterable of chunks."""
    return AsyncEventStream(chunks, Reader(dialect, max_event_bytes=max_event_bytes))


def _push_of(reader: Reader) -> Callable[[Chunk], Events]:
    """Saves a call for each chunk, unless a subclass may want to see it."""
    return reader._parser.push if type(reader) is Reader else reader.push


def _iterate(chunks: Iterable[Chunk], reader: Reader) -> Iterator[ResponsesEvent]:
    push = _push_of(reader)
    try:
        for chunk in chunks:
            for event in push(chunk):  # noqa: UP028 (faster than `yield from` on short lists)
                yield event
        yield from reader.finish()
    except MidstreamError as error:
        # The events of an error from `chunks` would be of another kind.
        if error is reader._parser.raised:
            yield from error.events
        raise


async def _aiterate(
    chunks: AsyncIterable[Chunk], reader: Reader
) -> AsyncGenerator[ResponsesEvent, None]:
    push = _push_of(reader)
    try:
        async for chunk in chunks:
            for event in push(chunk):
                yield event
        for event in reader.finish():
            yield event
    except MidstreamError as error:
        if error is reader._parser.raised:
            for event in error.events:
                yield event
        raise
