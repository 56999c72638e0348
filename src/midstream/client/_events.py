"""The events of one request, as `events()` returns them."""

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import aclosing, closing, suppress
from typing import Any, Self

import httpx2

from midstream.client import _http
from midstream.client._errors import NotAnEventStream
from midstream.errors import MidstreamError
from midstream.sse import Decoder, Event


class _Events:
    def __init__(self, request: httpx2.Request, options: dict[str, Any], decoder: Decoder) -> None:
        self._request = request
        self._options = options
        self._decoder = decoder
        self._response: httpx2.Response | None = None
        self._last_event_id = decoder.last_event_id

    @property
    def response(self) -> httpx2.Response:
        """The first response. Entering a `with` block or iterating sends its request."""
        if self._response is None:
            raise RuntimeError("the request has not been sent: enter the stream or iterate it")
        return self._response

    @property
    def location(self) -> str | None:
        """The URL from which any process can read on, or `None` if the server gave none."""
        return _http.location(self.response)

    @property
    def last_event_id(self) -> str:
        """The last id among the events yielded so far, to be given back as `last_event_id`."""
        return self._last_event_id

    def _is_refusal(self) -> bool:
        return not (_http.is_event_stream(self.response) or self.response.status_code == 204)

    def _refusal(self, excerpt: bytes) -> NotAnEventStream:
        message = _http.describe(self.response, excerpt)
        return NotAnEventStream(message, request=self._request, response=self.response)

    def _decode(self, chunk: bytes | None) -> Iterator[Event]:
        """The events in `chunk`, or for `None` those that a clean end completes."""
        failure = None
        try:
            events = self._decoder.finish() if chunk is None else self._decoder.push(chunk)
        except MidstreamError as error:
            failure, events = error, error.events
        for event in events:
            if event.id is not None:
                self._last_event_id = event.id
            yield event
        if failure:
            raise failure
        self._last_event_id = self._decoder.last_event_id


class EventStream(_Events):
    """An iterable of the `Event`s of one stream, and a context manager that closes it.

    It can be iterated once. Leaving the loop closes it too.
    """

    def __init__(
        self,
        client: httpx2.Client,
        request: httpx2.Request,
        options: dict[str, Any],
        decoder: Decoder,
    ) -> None:
        super().__init__(request, options, decoder)
        self._client = client

    def __enter__(self) -> Self:
        if self._response is None:
            self._response = self._client.send(self._request, stream=True, **self._options)
            if self._is_refusal():
                excerpt = b""
                with closing(self._response), suppress(httpx2.RequestError):
                    excerpt = next(self._response.iter_bytes(), b"")
                raise self._refusal(excerpt)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __iter__(self) -> Generator[Event, None, None]:
        with self:
            for chunk in self.response.iter_bytes():
                yield from self._decode(chunk)
            yield from self._decode(None)

    def iter_bytes(self) -> Iterator[bytes]:
        """The stream as one unbroken body instead of events, for `midstream.llm.read`."""
        with self:
            yield from self.response.iter_bytes()

    def close(self) -> None:
        """Release the connection. An early close cancels a stream that this request started."""
        if self._response is not None:
            self._response.close()


class AsyncEventStream(_Events):
    """`EventStream` for `async for` and `async with`."""

    def __init__(
        self,
        client: httpx2.AsyncClient,
        request: httpx2.Request,
        options: dict[str, Any],
        decoder: Decoder,
    ) -> None:
        super().__init__(request, options, decoder)
        self._client = client

    async def __aenter__(self) -> Self:
        if self._response is None:
            self._response = await self._client.send(self._request, stream=True, **self._options)
            if self._is_refusal():
                excerpt = b""
                async with aclosing(self._response), aclosing(self._response.aiter_bytes()) as body:
                    with suppress(httpx2.RequestError):
                        excerpt = await anext(body, b"")
                raise self._refusal(excerpt)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def __aiter__(self) -> AsyncGenerator[Event, None]:
        async with self:
            async for chunk in self.response.aiter_bytes():
                for event in self._decode(chunk):
                    yield event
            for event in self._decode(None):
                yield event

    async def aiter_bytes(self) -> AsyncIterator[bytes]:
        """The stream as one unbroken body instead of events, for `midstream.llm.aread`."""
        async with self:
            async for chunk in self.response.aiter_bytes():
                yield chunk

    async def aclose(self) -> None:
        """Release the connection. An early close cancels a stream that this request started."""
        if self._response is not None:
            await self._response.aclose()
