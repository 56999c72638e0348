"""httpx2 clients whose streamed responses survive cuts."""

from collections.abc import Callable
from contextlib import aclosing, closing
from typing import Any
from weakref import WeakSet

import anyio
import httpx2

from midstream.client._bodies import AsyncBody, Body
from midstream.client._events import AsyncEventStream, Call, EventStream
from midstream.client._logs import hide_stream_ids
from midstream.client._network import network_errors
from midstream.client._policy import EVENTS, Reconnect, Resumption, Settings
from midstream.sse import Decoder
from midstream.sse.framing import MAX_EVENT_BYTES

RESUME_FOR = 120.0

_HTTPX_TIMEOUT = httpx2.Timeout(5.0)
# Five seconds are too few for a model's first token or for a quiet feed.
_EVENTS_TIMEOUT = httpx2.Timeout(5.0, read=300.0)
_BODY_OPTIONS = ("content", "data", "files", "json")


class Client(httpx2.Client):
    """An `httpx2.Client` that resumes midstream's streams, as in `OpenAI(http_client=Client())`.

    It takes the options of its base, and these:

    - `resume_for`: the seconds without progress after which a cut raises `ResumeFailed`.
    - `cancel_on_close`: whether closing a stream early cancels it, if this client started it.
    - `on_reconnect`: called with a `Reconnect` before each attempt. What it raises ends the stream.
    - `max_event_bytes`: a larger event raises `EventTooLarge`.
    """

    def __init__(
        self,
        *,
        resume_for: float = RESUME_FOR,
        cancel_on_close: bool = True,
        on_reconnect: Callable[[Reconnect], object] | None = None,
        max_event_bytes: int = MAX_EVENT_BYTES,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        hide_stream_ids()
        self._settings = Settings(resume_for, cancel_on_close, on_reconnect, max_event_bytes)
        self._bodies: WeakSet[Body] = WeakSet()

    def send(
        self, request: httpx2.Request, *, stream: bool = False, **options: Any
    ) -> httpx2.Response:
        """Send a request. If the response is resumable, its body goes on across cuts."""
        response = super().send(request, stream=True, **options)
        if policy := Resumption.of(request, response, self._settings, **options):
            body = Body(self, response, policy)
            self._bodies.add(body)
            response = _with_body(response, body)
        if not stream:
            with closing(response):
                response.read()
        return response

    def events(
        self,
        url: httpx2.URL | str,
        *,
        method: str | None = None,
        last_event_id: str | None = None,
        follow: bool = False,
        **options: Any,
    ) -> EventStream:
        """The events of any SSE server, after `last_event_id` if one is given.

        `options` are those of `request`; `method` is POST with a body and GET without. A
        midstream server's stream is resumed exactly. Another server's is reconnected as a browser
        would, if the request is a GET; a clean close ends it, unless `follow` is true.

        Raises `NotAnEventStream` for any answer but an event stream or 204.
        """
        return EventStream(self, _events_call(self, url, method, last_event_id, follow, options))

    def close(self) -> None:
        """Close the streams that are still open, then the connections."""
        self._close_bodies()
        super().close()

    def __exit__(self, *exc_info: Any) -> None:
        self._close_bodies()
        super().__exit__(*exc_info)

    def _close_bodies(self) -> None:
        for body in list(self._bodies):
            body.close()


class AsyncClient(httpx2.AsyncClient):
    """`Client` for asyncio, as in `AsyncOpenAI(http_client=AsyncClient())`."""

    def __init__(
        self,
        *,
        resume_for: float = RESUME_FOR,
        cancel_on_close: bool = True,
        on_reconnect: Callable[[Reconnect], object] | None = None,
        max_event_bytes: int = MAX_EVENT_BYTES,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        hide_stream_ids()
        self._settings = Settings(resume_for, cancel_on_close, on_reconnect, max_event_bytes)
        self._bodies: WeakSet[AsyncBody] = WeakSet()

    async def send(
        self, request: httpx2.Request, *, stream: bool = False, **options: Any
    ) -> httpx2.Response:
        """Send a request. If the response is resumable, its body goes on across cuts."""
        with network_errors(request):
            response = await super().send(request, stream=True, **options)
        if policy := Resumption.of(request, response, self._settings, **options):
            body = AsyncBody(self, response, policy)
            self._bodies.add(body)
            response = _with_body(response, body)
        if not stream:
            async with aclosing(response):
                await response.aread()
        return response

    def events(
        self,
        url: httpx2.URL | str,
        *,
        method: str | None = None,
        last_event_id: str | None = None,
        follow: bool = False,
        **options: Any,
    ) -> AsyncEventStream:
        """`Client.events` for `async for`."""
        call = _events_call(self, url, method, last_event_id, follow, options)
        return AsyncEventStream(self, call)

    async def aclose(self) -> None:
        """Close the streams that are still open, then the connections."""
        await self._close_bodies()
        await super().aclose()

    async def __aexit__(self, *exc_info: Any) -> None:
        await self._close_bodies()
        await super().__aexit__(*exc_info)

    async def _close_bodies(self) -> None:
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as closers:
                for body in list(self._bodies):
                    closers.start_soon(body.aclose)


def _with_body(first: httpx2.Response, body: Body | AsyncBody) -> httpx2.Response:
    # Each connection is decompressed on its own, before its frames are joined to the others'.
    headers = [
        (name, value)
        for name, value in first.headers.raw
        if name.lower() not in (b"content-encoding", b"content-length")
    ]
    return httpx2.Response(
        first.status_code,
        headers=headers,
        stream=body,
        request=first.request,
        extensions=first.extensions,
        history=first.history,
        default_encoding=first.default_encoding,
    )


def _events_call(
    client: Client | AsyncClient,
    url: httpx2.URL | str,
    method: str | None,
    last_event_id: str | None,
    follow: bool,
    options: dict[str, Any],
) -> Call:
    send_options = {
        "auth": options.pop("auth", httpx2.USE_CLIENT_DEFAULT),
        "follow_redirects": options.pop("follow_redirects", True),
    }
    if method is None:
        method = "GET" if all(options.get(name) is None for name in _BODY_OPTIONS) else "POST"
    if client.timeout == _HTTPX_TIMEOUT:
        options.setdefault("timeout", _EVENTS_TIMEOUT)
    headers = httpx2.Headers({"Accept": "text/event-stream", "Cache-Control": "no-cache"})
    headers.update(options.pop("headers", None))
    if last_event_id:
        headers.update({b"Last-Event-ID": last_event_id.encode()})
    request = client.build_request(method, url, headers=headers, **options)
    request.extensions[EVENTS] = follow
    decoder = Decoder(max_event_bytes=client._settings.max_event_bytes)
    decoder.last_event_id = last_event_id or headers.get("last-event-id", "")
    return Call(request, send_options, decoder)
