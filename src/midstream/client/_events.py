"""The events of one request, as `events()` returns them."""

from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing, closing, suppress
from typing import Any, Self

import httpx2

from midstream.client._errors import NotAnEventStream
from midstream.client._httpx import location, outcome_of
from midstream.client.policy import describe
from midstream.errors import MidstreamError
from midstream.sse import Decoder, Event


class EventsRequest:
    """A request, its response and the position in it.

    It is apart from the stream that users hold, so that the stream's generator does not refer to
    its owner, and is closed as soon as that is dropped.
    """

    def __init__(self, request: httpx2.Request, options: dict[str, Any], decoder: Decoder) -> None:
        self.request = request
        self.options = options
        self.response: httpx2.Response | None = None
        self.last_event_id = decoder.last_event_id
        self._decoder = decoder

    def decode(self, chunk: bytes | None) -> Iterator[Event]:
        """The events in `chunk`, or for `None` those that a clean end completes."""
        failure = None
        try:
            events = self._decoder.finish() if chunk is None else self._decoder.push(chunk)
        except MidstreamError as error:
            failure, events = error, error.events
        for event in events:
            if event.id is not None:
                self.last_event_id = event.id
            yield event
        if failure:
            raise failure
        self.last_event_id = self._decoder.last_event_id


def _is_refusal(response: httpx2.Response) -> bool:
    return not (outcome_of(response).is_stream or response.status_code == 204)


def _refusal(response: httpx2.Response, excerpt: bytes) -> NotAnEventStream:
    message = describe(outcome_of(response, body=excerpt))
    return NotAnEventStream(message, request=response.request, response=response)


class _BaseEventStream:
    _call: EventsRequest

    @property
    def response(self) -> httpx2.Response:
        """The first response. Entering a `with` block or iterating sends its request."""
        if self._call.response is None:
            raise RuntimeError("the request has not been sent: enter the stream or iterate it")
        return self._call.response

    @property
    def location(self) -> str | None:
        """The URL from which any process can read on, or `None` if the server gave none."""
        return location(self.response)

    @property
    def last_event_id(self) -> str:
        """The last id among the events yielded so far, to be given back as `last_event_id`."""
        return self._call.last_event_id


class EventStream(_BaseEventStream):
    """An iterator of the `Event`s of one stream, and a context manager that closes it."""

    def __init__(self, client: httpx2.Client, call: EventsRequest) -> None:
        self._client = client
        self._call = call
        self._events = _events(client, call)

    def __enter__(self) -> Self:
        _open(self._client, self._call)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        return next(self._events)

    def iter_bytes(self) -> Generator[bytes, None, None]:
        """The stream as one unbroken body instead of events, for `midstream.llm.read`."""
        with self:
            yield from self.response.iter_bytes()

    def close(self) -> None:
        """Release the connection. An early close cancels a stream that this request started."""
        if self._call.response is not None:
            self._call.response.close()
        with suppress(ValueError):  # Another thread is reading, and will see the close.
            self._events.close()


def _open(client: httpx2.Client, call: EventsRequest) -> httpx2.Response:
    if call.response is None:
        response = call.response = client.send(call.request, stream=True, **call.options)
        if _is_refusal(response):
            excerpt = b""
            with closing(response), suppress(httpx2.RequestError):
                excerpt = next(response.iter_bytes(), b"")
            raise _refusal(response, excerpt)
    return call.response


def _events(client: httpx2.Client, call: EventsRequest) -> Generator[Event, None, None]:
    with closing(_open(client, call)) as response:
        for chunk in response.iter_bytes():
            yield from call.decode(chunk)
        yield from call.decode(None)


class AsyncEventStream(_BaseEventStream):
    """`EventStream` for `async for` and `async with`."""

    def __init__(self, client: httpx2.AsyncClient, call: EventsRequest) -> None:
        self._client = client
        self._call = call
        self._events = _aevents(client, call)

    async def __aenter__(self) -> Self:
        await _aopen(self._client, self._call)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        return await anext(self._events)

    async def aiter_bytes(self) -> AsyncGenerator[bytes, None]:
        """The stream as one unbroken body instead of events, for `midstream.llm.aread`."""
        async with self:
            async for chunk in self.response.aiter_bytes():
                yield chunk

    async def aclose(self) -> None:
        """Release the connection. An early close cancels a stream that this request started."""
        if self._call.response is not None:
            await self._call.response.aclose()
        with suppress(RuntimeError):  # Another task is reading, and will see the close.
            await self._events.aclose()


async def _aopen(client: httpx2.AsyncClient, call: EventsRequest) -> httpx2.Response:
    if call.response is None:
        response = call.response = await client.send(call.request, stream=True, **call.options)
        if _is_refusal(response):
            excerpt = b""
            async with aclosing(response), aclosing(response.aiter_bytes()) as body:
                with suppress(httpx2.RequestError):
                    excerpt = await anext(body, b"")
            raise _refusal(response, excerpt)
    return call.response


async def _aevents(client: httpx2.AsyncClient, call: EventsRequest) -> AsyncGenerator[Event, None]:
    async with aclosing(await _aopen(client, call)) as response:
        async for chunk in response.aiter_bytes():
            for event in call.decode(chunk):
                yield event
        for event in call.decode(None):
            yield event
