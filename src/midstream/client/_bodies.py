"""The two drivers of the policy: response bodies that go on over new connections."""

import socket
import sys
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

import anyio
import httpx2

from midstream.client._errors import AnswerTruncated, ResumeFailed
from midstream.client._httpx import BREAKS, acancel, asend, cancel, outcome_of, send
from midstream.client._sending import Sending
from midstream.client.policy import Attempt, Resumption, Unresumable
from midstream.errors import MidstreamError, StreamTruncated
from midstream.formats import strip_for_google

# How long a close waits for the line that marks the end, after an event that may be the last.
LAST_LOOK = 0.2


class _BaseBody:
    def __init__(self, sending: Sending, first: httpx2.Response, policy: Resumption) -> None:
        self._policy = policy
        self._request = sending.sent
        self._follow_ups = sending.follow_ups
        self._for_caller = strip_for_google if sending.for_google and policy.is_midstream else bytes
        self._response: httpx2.Response | None = first
        self._attempt: Attempt | None = None
        self._opened = time.monotonic()
        self._closed = False
        # Whether the caller holds the last frames, so that nobody is reading the connection.
        self._paused = False
        self.elapsed: timedelta | None = None

    def _next_request(self) -> dict[str, Any]:
        self._check_open()
        assert self._attempt is not None
        return self._follow_ups.build(self._attempt)

    def _is_stream(self, response: httpx2.Response) -> bool:
        """Take a response whose body is unread, and say whether that body is the stream."""
        self._response = response
        self._follow_ups.cookies.note(response)
        self._check_open()
        # The transport looks the timeout up when it starts on the body.
        extensions = response.request.extensions
        extensions["timeout"] = {**extensions.get("timeout", {}), "read": self._policy.silence}
        return outcome_of(response).is_stream

    def _next_step(
        self, response: httpx2.Response | None, error: Exception | None, excerpt: bytes
    ) -> float | bytes:
        """The wait before the next connection, or else the body's last bytes."""
        self._check_open()
        try:
            step = self._policy.disconnected(outcome_of(response, error, excerpt), time.monotonic())
        except MidstreamError as failure:
            # A status error's text has the location in it.
            raise failure from (error if isinstance(error, httpx2.RequestError) else None)
        if step is None:
            assert error is not None
            raise error
        if isinstance(step, Attempt):
            self._attempt = step
            return step.delay
        return step

    def _fail(self, error: MidstreamError) -> Iterator[bytes]:
        """Yield what came before the policy's error, then raise that as one of httpx2's."""
        while error.events:
            yield self._for_caller(error.events.pop(0))
        if isinstance(error, Unresumable):
            raise ResumeFailed(
                str(error),
                request=self._request,
                status_code=error.status,
                last_event_id=error.last_event_id,
            ) from error.__cause__
        if isinstance(error, StreamTruncated):
            raise AnswerTruncated(str(error), request=self._request) from error.__cause__
        raise error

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


class ResumingBody(_BaseBody, httpx2.SyncByteStream):
    def __init__(
        self, client: httpx2.Client, sending: Sending, first: httpx2.Response, policy: Resumption
    ) -> None:
        super().__init__(sending, first, policy)
        self._client = client
        self._chunks: Iterator[bytes] = iter(())
        self._is_begun = False

    def __iter__(self) -> Iterator[bytes]:
        self._is_begun = True
        feed, for_caller = self._policy.feed, self._for_caller
        try:
            while True:
                response, error, excerpt = self._response, None, b""
                try:
                    response = response or send(self._client, self._next_request())
                    self._chunks = _chunks_of(response)
                    if self._is_stream(response):
                        for chunk in self._chunks:
                            if frames := feed(chunk):
                                self._paused = True
                                yield for_caller(frames)
                                self._paused = False
                                if self._closed:
                                    break
                    else:
                        excerpt = next(self._chunks, b"")
                except BREAKS as caught:
                    error = caught
                self._release()
                step = self._next_step(response, error, excerpt)
                if isinstance(step, bytes):
                    ending = for_caller(step)
                    break
                time.sleep(step)
        except MidstreamError as failure:
            self._release()
            yield from self._fail(failure)
        if ending:
            yield ending

    def close(self) -> None:
        if not self._mark_closed() or sys.is_finalizing():
            return
        try:
            connection = _own_socket(self._response)
            if connection and self._is_begun and not self._paused:
                # This wakes a reader in another thread. The socket is closed only afterwards, or
                # the cancellation's could get its number, and the reader would wait on that.
                _shut(connection)
            else:
                if connection and self._paused and self._policy.cancels:
                    self._look_for_end(connection)
                self._release()
            cancel(self._client, self._follow_ups, self._policy.cancellation())
        finally:
            self._release()

    def _release(self) -> None:
        response, self._response = self._response, None
        if response is not None:
            response.close()

    def _look_for_end(self, connection: socket.socket) -> None:
        # A blocking read ends early only if its socket is shut.
        timer = threading.Timer(LAST_LOOK, _shut, [connection])
        # No thread can be started while the interpreter exits.
        with suppress(RuntimeError, MidstreamError, *BREAKS):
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


class AsyncResumingBody(_BaseBody, httpx2.AsyncByteStream):
    def __init__(
        self,
        client: httpx2.AsyncClient,
        sending: Sending,
        first: httpx2.Response,
        policy: Resumption,
    ) -> None:
        super().__init__(sending, first, policy)
        self._client = client
        self._chunks: AsyncIterator[bytes] = first.aiter_bytes()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        feed, for_caller = self._policy.feed, self._for_caller
        try:
            while True:
                response, error, excerpt = self._response, None, b""
                try:
                    response = response or await asend(self._client, self._next_request())
                    self._chunks = _achunks_of(response)
                    if self._is_stream(response):
                        async for chunk in self._chunks:
                            if frames := feed(chunk):
                                self._paused = True
                                yield for_caller(frames)
                                self._paused = False
                                if self._closed:
                                    break
                    else:
                        excerpt = await anext(self._chunks, b"")
                except BREAKS as caught:
                    error = caught
                await self._release()
                step = self._next_step(response, error, excerpt)
                if isinstance(step, bytes):
                    ending = for_caller(step)
                    break
                await anyio.sleep(step)
        except MidstreamError as failure:
            await self._release()
            for frames in self._fail(failure):
                yield frames
        if ending:
            yield ending

    async def aclose(self) -> None:
        if not self._mark_closed():
            return
        with anyio.CancelScope(shield=True):
            try:
                if self._paused and self._policy.cancels:
                    await self._look_for_end()
            finally:
                await self._release()
        await acancel(self._client, self._follow_ups, self._policy.cancellation())

    async def _release(self) -> None:
        response, self._response = self._response, None
        if response is not None:
            await response.aclose()
            # It is running if another task reads, or if the loop is shutting its generators down.
            with suppress(RuntimeError):
                if isinstance(self._chunks, AsyncGenerator):
                    await self._chunks.aclose()

    async def _look_for_end(self) -> None:
        with anyio.move_on_after(LAST_LOOK), suppress(RuntimeError, MidstreamError, *BREAKS):
            # A loop that shuts down closes all generators at once, and must find this one idle.
            await anyio.sleep(0)
            async for chunk in self._chunks:
                if self._settles(chunk):
                    break
