"""Passing an upstream's body on, so that nothing is lost and a cut is never taken for the end."""

import asyncio
import zlib

import aiohttp

from midstream.asgi.messages import Headers, Message, Send, is_event_stream
from midstream.server._upstream import end_to_end
from midstream.sse.payloads import is_whole
from midstream.stores.limits import CHUNK_BYTES

_INFLATABLE = (b"gzip", b"x-gzip", b"deflate")
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class UpstreamAnswer:
    """The upstream's response: unchanged, except that an event stream is decompressed."""

    def __init__(self, response: aiohttp.ClientResponse, send: Send) -> None:
        self._content = response.content
        self._protocol = response.connection.protocol if response.connection else None
        self._send = send
        self._last_line: _LastLine | None = None
        self._inflating: _Inflating | None = None
        self._ends_by_closing = not any(
            name in response.headers for name in ("content-length", "transfer-encoding")
        )
        headers = end_to_end(response.raw_headers)
        if response.status in (204, 304):  # uvicorn would wait for a body of that length
            headers = _without(headers, b"content-length")
        self.start: Message = {"type": "http.response.start", "status": response.status}
        plain = _without(headers, b"content-encoding", b"content-length")
        compressed = dict(headers).get(b"content-encoding", b"").lower() in _INFLATABLE
        if is_event_stream(self.start, plain if compressed else headers):
            if self._ends_by_closing:
                self._send = self._last_line = _LastLine(self._send)
            if compressed:
                self._send = self._inflating = _Inflating(self._send)
                headers = plain
        self.start["headers"] = headers

    async def copy(self) -> None:
        """Send the body's bytes as they arrive. Raises `aiohttp.ClientError` and `zlib.error`."""
        content, send = self._content, self._send
        watching = self._watch_connection()
        try:
            while chunk := await content.readany():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except aiohttp.ClientError:
            # aiohttp raises ahead of the bytes that it still holds, and has no public way to them.
            if chunk := content._read_nowait(-1):
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            raise
        finally:
            if watching is not None:
                watching.remove_done_callback(self._on_close)
        # aiohttp takes any close for the end of such a body, a reset too.
        error = self._protocol.exception() if self._protocol is not None else None
        if self._ends_by_closing and isinstance(error, aiohttp.ClientOSError):
            raise error
        if self._last_line is not None and not self._last_line.is_whole():
            raise aiohttp.ClientPayloadError
        if self._ends_by_closing and self._inflating is not None and not self._inflating.is_whole:
            raise aiohttp.ClientPayloadError

    def _watch_connection(self) -> asyncio.Future[None] | None:
        """After a malformed chunk aiohttp closes the connection, but leaves the reader waiting."""
        if self._protocol is None or (closed := self._protocol.closed) is None:
            self._on_close()
            return None
        closed.remove_done_callback(_ignore_outcome)  # from the connection's last use
        closed.add_done_callback(_ignore_outcome)
        closed.add_done_callback(self._on_close)
        return closed

    def _on_close(self, _: object = None) -> None:
        if not self._content.is_eof() and self._content.exception() is None:
            self._content.set_exception(aiohttp.ClientPayloadError())


def _ignore_outcome(closed: asyncio.Future[None]) -> None:
    if not closed.cancelled():
        closed.exception()


def _without(headers: Headers, *names: bytes) -> Headers:
    return [(name, value) for name, value in headers if name not in names]


class _Inflating:
    """A `send` that undoes gzip or deflate, a bounded piece at a time."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)

    @property
    def is_whole(self) -> bool:
        return self._inflater.eof

    async def __call__(self, message: Message) -> None:
        rest = message["body"]
        while rest or not self.is_whole:
            if self.is_whole:  # another gzip member follows
                self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            piece = self._inflater.decompress(rest, CHUNK_BYTES)
            rest = self._inflater.unused_data or self._inflater.unconsumed_tail
            if piece:
                await self._send({**message, "body": piece})
            elif not rest:
                return


class _LastLine:
    """A `send` for a stream that ends by closing its connection, just as a dropped one does."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._line = bytearray()

    async def __call__(self, message: Message) -> None:
        body = message["body"]
        start = max(body.rfind(b"\n"), body.rfind(b"\r")) + 1
        if start:
            self._line.clear()
        self._line += body[start:]
        await self._send(message)

    def is_whole(self) -> bool:
        """Whether the last line has its newline, or plainly needs no more."""
        name, _, value = self._line.strip().partition(b":")
        return not name or is_whole(bytes(value))
