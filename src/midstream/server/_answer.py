"""What the relay makes of an upstream's response: its headers, and an event stream's body."""

import asyncio
import re
import zlib
from collections.abc import Callable

from midstream.asgi.messages import Headers, Scope, as_text
from midstream.client.policy import Breakage
from midstream.formats import audience_of
from midstream.server._http import end_to_end, without
from midstream.server._outbound import BULK_BYTES, CLOSED, UpstreamResponse
from midstream.server._upstream import Upstream
from midstream.sse.payloads import is_whole
from midstream.stores.limits import CHUNK_BYTES

_INFLATABLE = ("gzip", "x-gzip", "deflate")
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32

# The start of a comment; then its rest, and all but the last of the comments that follow it.
_COMMENTS = re.compile(
    rb"([\r\n]:[^\r\n]{0,16}+)[^\r\n]*+(?:(?:\r\n?|\n):[^\r\n]*+(?=(?:\r\n?|\n):))*+"
)
_SIGNS_OF_EVENTS = (b"data:", b"\n\n", b"\n\r\n", b"\r\r")

# The upstream's pages would share the console's origin, and could take its token. Without
# `allow-same-origin` each gets an origin of its own, with no storage and no service workers.
_SANDBOX = b"sandbox allow-scripts allow-forms allow-popups allow-modals allow-downloads"


def has_events(response: UpstreamResponse) -> bool:
    """Whether the body is an event stream that the relay can read."""
    encoding = _encoding(response)
    return response.outcome.is_stream and encoding in ("", "identity", *_INFLATABLE)


def relayed_headers(
    response: UpstreamResponse, scope: Scope, upstream: Upstream, asked: str
) -> Headers:
    """The headers for the client whose request has this scope, and went to the URL `asked`."""
    headers = []
    status = response.outcome.status or 0
    is_stream = has_events(response) or status == 204
    for name, value in end_to_end(response.headers):
        if name == b"location" and 300 <= status < 400:
            value = upstream.on_relay(value.decode("latin-1"), asked).encode("latin-1")
        # An upstream that is midstream says how to resume its stream, which only the relay does.
        if not (is_stream and name.startswith(b"midstream-")):
            headers.append((name, value))
    if is_stream:
        headers = without(headers, b"content-length", b"content-encoding")
    # A browser makes a page even of a body without a type. Others may keep one in a shared cache.
    media_type = response.outcome.header("content-type").lower()
    is_browser = audience_of(scope["method"], as_text(scope["headers"])).browser
    if is_browser or "html" in media_type or "xml" in media_type:
        headers.append((b"content-security-policy", _SANDBOX))
    return headers


def _encoding(response: UpstreamResponse) -> str:
    return response.outcome.header("content-encoding").lower()


class EventBody:
    """An event stream's bytes, decompressed, in pieces that do not hold the event loop.

    A body that ends by closing its connection ends just as a dropped one does, and a gateway may
    end a cut one cleanly. Its response is failed here if its compression, or the last line before
    such a close, shows that it was cut.
    """

    def __init__(self, response: UpstreamResponse, silence: float | None) -> None:
        self._response = response
        self._silence = silence
        self._is_compressed = _encoding(response) in _INFLATABLE
        self._inflater: zlib._Decompress | None = None  # until the first byte
        self._unread = b""
        self._has_more = False  # without another read from the response
        self._line_start = b"\n"  # the last newline and the byte after it, if they are known
        self._last_line = bytearray()
        self._needs_every_byte = self._is_compressed or response.ends_by_closing
        self._is_in_bulk = False

    async def read(self, shortcut: Callable[[bytes], bool] | None) -> bytes | None:
        """The next bytes, perhaps none, or `None` when the response's outcome is final.

        Meanwhile, bytes that need nothing done to them go to `shortcut`; see `UpstreamResponse`.
        """
        response = self._response
        if self._needs_every_byte or self._is_in_bulk:
            shortcut = None
        if self._has_more:
            await asyncio.sleep(0)
        elif (received := await response.read(self._silence, shortcut)) is not None:
            self._unread = received
            if shortcut is not None:
                self._line_start = b""
        else:
            if not (response.outcome.failure or self._is_whole()):
                response.fail(Breakage.BROKEN, CLOSED)
            return None
        try:
            piece = self._next_piece()
        except zlib.error:
            response.fail(Breakage.BROKEN, "the upstream's compression is broken")
            return None
        self._has_more = bool(self._unread) or len(piece) == CHUNK_BYTES
        self._is_in_bulk = len(piece) >= BULK_BYTES
        piece = self._with_fewer_comments(piece)
        if response.ends_by_closing:
            if start := _after_last_newline(piece):
                self._last_line.clear()
            self._last_line += piece[start:]
        return piece

    def _with_fewer_comments(self, piece: bytes) -> bytes:
        """Without a blank line they would gather into one huge frame, to be handled in one go."""
        known = self._line_start
        text = known + piece
        start = _after_last_newline(text)
        self._line_start = text[start - 1 : start + 1] if start else b""
        if not self._is_in_bulk or any(sign in piece for sign in _SIGNS_OF_EVENTS):
            return piece
        return _COMMENTS.sub(rb"\1", text)[len(known) :]

    def _next_piece(self) -> bytes:
        unread, inflater = self._unread, self._inflater
        if not self._is_compressed:
            self._unread = unread[CHUNK_BYTES:]
            return unread[:CHUNK_BYTES]
        if inflater is None or (inflater.eof and unread):  # gzip may have several members
            inflater = self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        piece = inflater.decompress(unread, CHUNK_BYTES)
        self._unread = inflater.unused_data or inflater.unconsumed_tail
        return piece

    def _is_whole(self) -> bool:
        """Whether the compression is finished, and the last line too or plainly needs no more."""
        if self._inflater is not None and not self._inflater.eof:
            return False
        name, _, value = self._last_line.strip().partition(b":")
        return not name or is_whole(bytes(value))


def _after_last_newline(text: bytes) -> int:
    return max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
