"""httpx2 clients whose streamed responses survive cuts."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import aclosing, closing
from typing import Any
from weakref import WeakSet

import anyio
import httpx2

from midstream.client._bodies import AsyncResumingBody, ResumingBody
from midstream.client._events import AsyncEventStream, EventsRequest, EventStream
from midstream.client._httpx import (
    BREAKS,
    acancel,
    asend,
    cancel,
    hide_stream_ids,
    send,
    with_body,
)
from midstream.client._sending import Ledger, Sending
from midstream.client.policy import EVENTS, PolicyOptions, Reconnect
from midstream.sse import Decoder

_DEFAULTS = PolicyOptions()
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
    - `check_endings`: whether another server's stream that stops in mid-answer raises
      `AnswerTruncated`.
    """

    def __init__(
        self,
        *,
        resume_for: float = _DEFAULTS.resume_for,
        cancel_on_close: bool = True,
        on_reconnect: Callable[[Reconnect], object] | None = None,
        max_event_bytes: int = _DEFAULTS.max_event_bytes,
        check_endings: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        hide_stream_ids()
        self._ledger = Ledger(
            PolicyOptions(resume_for, cancel_on_close, on_reconnect, max_event_bytes, check_endings)
        )
        self._bodies: WeakSet[ResumingBody] = WeakSet()

    def send(
        self, request: httpx2.Request, *, stream: bool = False, **options: Any
    ) -> httpx2.Response:
        """Send a request. If the response is resumable, its body goes on across cuts."""
        sending = Sending(self, self._ledger, request, stream, options)
        response = self._find_response(sending)
        if policy := sending.resumption(response):
            body = ResumingBody(self, sending, response, policy)
            self._bodies.add(body)
            response = with_body(response, body, sending.sent)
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
        return EventStream(self, _events_request(self, url, method, last_event_id, follow, options))

    def close(self) -> None:
        """Close the streams that are still open, then the connections."""
        self._close_streams()
        super().close()

    def __exit__(self, *exc_info: Any) -> None:
        self._close_streams()
        super().__exit__(*exc_info)

    def _close_streams(self) -> None:
        for body in list(self._bodies):
            body.close()
        for sending in self._ledger.unanswered():
            self._cancel(sending)

    def _find_response(self, sending: Sending) -> httpx2.Response:
        self._ledger.under_way.add(sending)
        try:
            while sending.arguments:
                self._try(sending, sending.arguments)
        except BaseException:
            self._cancel(sending)
            raise
        finally:
            self._ledger.under_way.discard(sending)
        if grace := sending.park():
            timer = threading.Timer(grace, self._cancel_parked, [sending])
            timer.daemon = True
            timer.start()
        elif sending.fate_unknown:
            self._cancel(sending)
        return sending.result()

    def _try(self, sending: Sending, arguments: dict[str, Any]) -> None:
        if sending.delay:
            time.sleep(sending.delay)
        response = None
        try:
            response = send(self, arguments)
            if sending.heard(response, response.read() if sending.needs_body(response) else None):
                response = None
        except BREAKS as error:
            sending.heard(error)
        finally:
            if response is not None:
                response.close()

    def _cancel(self, sending: Sending) -> None:
        cancel(self, sending.follow_ups, sending.cancellation())

    def _cancel_parked(self, sending: Sending) -> None:
        if sending.unpark():
            self._cancel(sending)


class AsyncClient(httpx2.AsyncClient):
    """`Client` for asyncio, as in `AsyncOpenAI(http_client=AsyncClient())`."""

    def __init__(
        self,
        *,
        resume_for: float = _DEFAULTS.resume_for,
        cancel_on_close: bool = True,
        on_reconnect: Callable[[Reconnect], object] | None = None,
        max_event_bytes: int = _DEFAULTS.max_event_bytes,
        check_endings: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        hide_stream_ids()
        self._ledger = Ledger(
            PolicyOptions(resume_for, cancel_on_close, on_reconnect, max_event_bytes, check_endings)
        )
        self._bodies: WeakSet[AsyncResumingBody] = WeakSet()
        self._cancellations: set[asyncio.Task[None]] = set()

    async def send(
        self, request: httpx2.Request, *, stream: bool = False, **options: Any
    ) -> httpx2.Response:
        """Send a request. If the response is resumable, its body goes on across cuts."""
        sending = Sending(self, self._ledger, request, stream, options)
        response = await self._find_response(sending)
        if policy := sending.resumption(response):
            body = AsyncResumingBody(self, sending, response, policy)
            self._bodies.add(body)
            response = with_body(response, body, sending.sent)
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
        call = _events_request(self, url, method, last_event_id, follow, options)
        return AsyncEventStream(self, call)

    async def aclose(self) -> None:
        """Close the streams that are still open, then the connections."""
        await self._close_streams()
        await super().aclose()

    async def __aexit__(self, *exc_info: Any) -> None:
        await self._close_streams()
        await super().__aexit__(*exc_info)

    async def _close_streams(self) -> None:
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as closers:
                for body in list(self._bodies):
                    closers.start_soon(body.aclose)
                for sending in self._ledger.unanswered():
                    closers.start_soon(self._cancel, sending)
            if self._cancellations:
                await asyncio.wait(self._cancellations)

    async def _find_response(self, sending: Sending) -> httpx2.Response:
        self._ledger.under_way.add(sending)
        try:
            while sending.arguments:
                await self._try(sending, sending.arguments)
        except GeneratorExit:
            raise  # The coroutine is being discarded, and cannot wait for anything.
        except BaseException:
            await self._cancel(sending)
            raise
        finally:
            self._ledger.under_way.discard(sending)
        if grace := sending.park():
            asyncio.get_running_loop().call_later(grace, self._cancel_parked, sending)
        elif sending.fate_unknown:
            await self._cancel(sending)
        return sending.result()

    async def _try(self, sending: Sending, arguments: dict[str, Any]) -> None:
        if sending.delay:
            await anyio.sleep(sending.delay)
        response = None
        try:
            response = await asend(self, arguments)
            body = await response.aread() if sending.needs_body(response) else None
            if sending.heard(response, body):
                response = None
        except BREAKS as error:
            sending.heard(error)
        finally:
            if response is not None:
                await response.aclose()

    async def _cancel(self, sending: Sending) -> None:
        await acancel(self, sending.follow_ups, sending.cancellation())

    def _cancel_parked(self, sending: Sending) -> None:
        if sending.unpark():
            task = asyncio.create_task(self._cancel(sending))
            self._cancellations.add(task)
            task.add_done_callback(self._cancellations.discard)


def _events_request(
    client: Client | AsyncClient,
    url: httpx2.URL | str,
    method: str | None,
    last_event_id: str | None,
    follow: bool,
    options: dict[str, Any],
) -> EventsRequest:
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
    decoder = Decoder(max_event_bytes=client._ledger.options.max_event_bytes)
    decoder.last_event_id = last_event_id or headers.get("last-event-id", "")
    return EventsRequest(request, send_options, decoder)
