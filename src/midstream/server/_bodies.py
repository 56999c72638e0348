"""Passing an upstream's body on, so that nothing is lost and a cut is never taken for the end."""

import zlib
from collections.abc import Awaitable, Callable

import aiohttp
import msgspec

from midstream.asgi._types import Message, Send
from midstream.hub._limits import CHUNK_BYTES

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class BodyCut(Exception):
    """The connection closed inside an event."""


async def copy_body(content: aiohttp.StreamReader, send: Send) -> None:
    """Send the bytes as they arrive, but not the message that ends the response."""
    try:
        while chunk := await content.readany():
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
    except aiohttp.ClientError:
        # aiohttp raises ahead of the bytes that it still holds, and has no public way to them.
        if chunk := content._read_nowait(-1):
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        raise


def inflating(send: Send) -> Callable[[Message], Awaitable[None]]:
    """A `send` that undoes gzip or deflate, a bounded piece at a time. It raises `zlib.error`."""
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)

    async def inflate(message: Message) -> None:
        nonlocal inflater
        rest = message["body"]
        while True:
            if inflater.eof:  # another gzip member may follow
                inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            piece = inflater.decompress(rest, CHUNK_BYTES)
            rest = inflater.unused_data or inflater.unconsumed_tail
            if piece:
                await send({**message, "body": piece})
            elif not rest:
                return

    return inflate


class LastLine:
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

    def check(self) -> None:
        """Raise `BodyCut` if the last line has no newline, unless it is plainly whole."""
        value = self._line.partition(b":")[2].strip()
        if self._line and not self._line.startswith(b":") and value != b"[DONE]":
            try:
                msgspec.json.decode(value, type=dict[str, msgspec.Raw])
            except (ValueError, RecursionError, msgspec.DecodeError):
                raise BodyCut from None
