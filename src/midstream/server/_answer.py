"""What the relay makes of an upstream's response: its headers, and an event stream's body."""

import asyncio
import zlib

from midstream.asgi.messages import Headers, Scope, as_text
from midstream.client.policy import Breakage
from midstream.formats import audience_of
from midstream.server._http import end_to_end, without
from midstream.server._outbound import CLOSED, UpstreamResponse
from midstream.server._upstream import Upstream
from midstream.sse.payloads import is_whole
from midstream.stores.limits import CHUNK_BYTES

_INFLATABLE = ("gzip", "x-gzip", "deflate")
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32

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

    A body that ends by closing its connection ends just as a dropped one does. Its response is
    failed here if the last line or the compression shows that it was cut.
    """

    def __init__(self, response: UpstreamResponse, silence: float | None) -> None:
        self._response = response
        self._silence = silence
        is_compressed = _encoding(response) in _INFLATABLE
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB) if is_compressed else None
        self._unread = b""
        self._has_more = False  # without another read from the response
        self._last_line = bytearray()
        # Whether the response's bytes are the stream's, and need not pass through here.
        self.is_verbatim = not (is_compressed or response.ends_by_closing)

    async def read(self) -> bytes | None:
        """The next bytes, perhaps none, or `None` when the response's outcome is final."""
        response = self._response
        if self._has_more:
            await asyncio.sleep(0)
        elif (received := await response.read(self._silence)) is not None:
            self._unread = received
        else:
            if response.ends_by_closing and not (response.outcome.failure or self._is_whole()):
                response.fail(Breakage.BROKEN, CLOSED)
            return None
        try:
            piece = self._next_piece()
        except zlib.error:
            response.fail(Breakage.BROKEN, "the upstream's compression is broken")
            return None
        self._has_more = bool(self._unread) or len(piece) == CHUNK_BYTES
        if response.ends_by_closing:
            if start := max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1:
                self._last_line.clear()
            self._last_line += piece[start:]
        return piece

    def _next_piece(self) -> bytes:
        unread, inflater = self._unread, self._inflater
        if inflater is None:
            self._unread = unread[CHUNK_BYTES:]
            return unread[:CHUNK_BYTES]
        if inflater.eof and unread:  # another gzip member follows
            inflater = self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        piece = inflater.decompress(unread, CHUNK_BYTES)
        self._unread = inflater.unused_data if inflater.eof and unread else inflater.unconsumed_tail
        return piece

    def _is_whole(self) -> bool:
        """Whether the compression is finished, and the last line too or plainly needs no more."""
        if self._inflater is not None and not self._inflater.eof:
            return False
        name, _, value = self._last_line.strip().partition(b":")
        return not name or is_whole(bytes(value))
