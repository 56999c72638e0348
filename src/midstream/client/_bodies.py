"""The two drivers of the policy: response bodies that go on over new connections."""

import socket
import sys
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import suppress
from datetime import timedelta

import anyio
import httpx2

from midstream.client._cursors import Gap
from midstream.client._network import network_errors
from midstream.client._policy import Resumption
from midstream.errors import EventTooLarge

# How long a close waits for the line that marks the end, after an event that may be the last.
LAST_LOOK = 0.2

# Response hooks often raise for a status, which is then judged like any other.
_BREAKS = (httpx2.RequestError, httpx2.HTTPStatusError, Gap)


class _Body:
    def __init__(self, first: httpx2.Response, policy: Resumption) -> None:
        self._policy = policy
        self._response: httpx2.Response | None = first
        self._opened = time.monotonic()
        self._closed = False
        # Whether the caller holds the last frames, so that nobody is reading the connection.
        self._paused = False
        self.elapsed: timedelta | None = None

    def _check_open(self) -> None:
        if self._closed:
            raise httpx2.ReadError("the response was closed while it was being read")

    def _mark_closed(self) -> bool:
        """Say whether this is the first close."""
        if self._closed:
            return False
        self._closed = True
        self.elapsed = timedelta(seconds=time.monotonic() - self._opened)
        return True

    def _settles(self, chunk: bytes) -> bool:
        """Whether the bytes that came after a close say if it was early."""
        return bool(self._policy.feed(chunk)) or not self._policy.cancels


def _is_plain(response: httpx2.Response) -> bool:
    """Whether the body can skip httpx2's decoding, which costs as much as all our own work."""
    return not response.is_stream_consumed and "content-encoding" not in response.headers


def _chunks_of(response: httpx2.Response) -> Iterator[bytes]:
    if _is_plain(response) and isinstance(response.stream, httpx2.SyncByteStream):
        return iter(response.stream)
    return response.iter_bytes()


def _achunks_of(response: httpx2.Response) -> AsyncIterator[bytes]:
    if _is_plain(response) and isinstance(response.stream, httpx2.AsyncByteStream):
        return aiter(response.stream)
    return response.aiter_bytes()


class Body(_Body, httpx2.SyncByteStream):
    def __init__(self, client: httpx2.Client, first: httpx2.Response, policy: Resumption) -> None:
        super().__init__(first, policy)
        self._client = client
        self._chunks: Iterator[bytes] = iter(())

    def __iter__(self) -> Iterator[bytes]:
        policy, feed = self._policy, self._policy.feed
        while True:
            error = None
            try:
                response = self._response = self._response or self._reconnect()
                self._check_open()
                self._chunks = _chunks_of(response)
                if policy.connected(response):
                    for chunk in self._chunks:
                        if frames := feed(chunk):
                            self._paused = True
                            yield frames
                            self._paused = False
                            if self._closed:
                                break
                else:
                    policy.refused(next(self._chunks, b""))
            except _BREAKS as caught:
                error = caught
            except EventTooLarge as oversized:
                while oversized.events:
                    yield oversized.events.pop()
                raise
            self._release()
            self._check_open()
            delay = policy.disconnected(error, time.monotonic())
            if delay is None:
                break
            time.sleep(delay)
        if policy.ending:
            yield policy.ending

    def close(self) -> None:
        if not self._mark_closed() or sys.is_finalizing():
            return
        try:
            connection = _own_socket(self._response)
            if connection and not self._paused:
                _shut(connection)  # Wakes a reader in another thread, which a close would not.
            elif connection and self._policy.cancels:
                self._look_for_end(connection)
        finally:
            self._release()
        while self._policy.cancels:
            attempt = self._policy.cancellation(self._client.cookies)
            send, note = httpx2.Client.send, self._policy.cancellation_answered
            try:
                note(send(self._client, attempt.request, **attempt.options))
            except Exception as error:
                note(error)

    def _reconnect(self) -> httpx2.Response:
        self._check_open()
        attempt = self._policy.next_attempt(self._client.cookies, time.monotonic())
        return httpx2.Client.send(self._client, attempt.request, stream=True, **attempt.options)

    def _release(self) -> None:
        response, self._response = self._response, None
        if response is not None:
            response.close()

    def _look_for_end(self, connection: socket.socket) -> None:
        # A blocking read ends early only if its socket is shut.
        timer = threading.Timer(LAST_LOOK, _shut, [connection])
        # No thread can be started while the interpreter exits.
        with suppress(RuntimeError, EventTooLarge, *_BREAKS):
            timer.start()
            try:
                any(map(self._settles, self._chunks))
            finally:
                timer.cancel()
                timer.join()


def _own_socket(response: httpx2.Response | None) -> socket.socket | None:
    """The socket of an open response, unless others share it, as they do in HTTP/2."""
    if response is None or response.is_closed or not response.http_version.startswith("HTTP/1"):
        return None
    stream = response.extensions.get("network_stream")
    connection = stream and stream.get_extra_info("socket")
    return connection if isinstance(connection, socket.socket) else None


def _shut(connection: socket.socket) -> None:
    with suppress(OSError):
        # The method of a TLS socket would also discard the state that its reader is using.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


class AsyncBody(_Body, httpx2.AsyncByteStream):
    def __init__(
        self, client: httpx2.AsyncClient, first: httpx2.Response, policy: Resumption
    ) -> None:
        super().__init__(first, policy)
        self._client = client
        self._chunks: AsyncIterator[bytes] = first.aiter_bytes()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        policy, feed = self._policy, self._policy.feed
        while True:
            error = None
            try:
                response = self._response = self._response or await self._reconnect()
                self._check_open()
                self._chunks = _achunks_of(response)
                if policy.connected(response):
                    async for chunk in self._chunks:
                        if frames := feed(chunk):
                            self._paused = True
                            yield frames
                            self._paused = False
                            if self._closed:
                                break
                else:
                    policy.refused(await anext(self._chunks, b""))
            except _BREAKS as caught:
                error = caught
            except EventTooLarge as oversized:
                while oversized.events:
                    yield oversized.events.pop()
                raise
            await self._release()
            self._check_open()
            delay = policy.disconnected(error, time.monotonic())
            if delay is None:
                break
            await anyio.sleep(delay)
        if policy.ending:
            yield policy.ending

    async def aclose(self) -> None:
        if not self._mark_closed():
            return
        # A cancelled task closes its streams too, and their producers must hear of it.
        with anyio.CancelScope(shield=True):
            try:
                if self._paused and self._policy.cancels:
                    await self._look_for_end()
            finally:
                await self._release()
            while self._policy.cancels:
                attempt = self._policy.cancellation(self._client.cookies)
                send, note = httpx2.AsyncClient.send, self._policy.cancellation_answered
                try:
                    note(await send(self._client, attempt.request, **attempt.options))
                except Exception as error:
                    note(error)

    async def _reconnect(self) -> httpx2.Response:
        self._check_open()
        attempt = self._policy.next_attempt(self._client.cookies, time.monotonic())
        send = httpx2.AsyncClient.send
        with network_errors(attempt.request):
            return await send(self._client, attempt.request, stream=True, **attempt.options)

    async def _release(self) -> None:
        response, self._response = self._response, None
        if response is not None:
            await response.aclose()
            # It is running if another task reads, or if the loop is shutting its generators down.
            with suppress(RuntimeError):
                if isinstance(self._chunks, AsyncGenerator):
                    await self._chunks.aclose()

    async def _look_for_end(self) -> None:
        with anyio.move_on_after(LAST_LOOK), suppress(RuntimeError, EventTooLarge, *_BREAKS):
            # A loop that shuts down closes all generators at once, and must find this one idle.
            await anyio.sleep(0)
            async for chunk in self._chunks:
                if self._settles(chunk):
                    break
