"""The HTTP/1.1 client: connections to the upstream, and the responses that come over them.

httptools parses. A connection's protocol is the `UpstreamResponse` that it carries, or between two
its `UpstreamLink`. Nothing here raises for a failure: a response's `outcome` says what came, or why
nothing did, as the resuming policy takes it. Every byte that came before a failure can be read.
"""

import asyncio
import os
import re
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from time import monotonic
from typing import Any, cast
from urllib.parse import urlsplit

import aiohappyeyeballs
import httptools

from midstream.asgi.messages import Headers
from midstream.client.policy import Breakage, Outcome, RequestHead
from midstream.server._http import MAX_HEAD_BYTES, encode_head, tokens
from midstream.server._upstream import Proxy, Upstream
from midstream.stores.limits import CHUNK_BYTES, KIB

_CONNECT_TIMEOUT = 10
_NEXT_ADDRESS_DELAY = 0.25  # as RFC 8305 advises
# Under the 5 s after which many servers close an idle connection: a POST cannot be tried again.
_IDLE_TIMEOUT = 4
# A model may be silent for as long as it likes, so TCP has to tell whether its machine is gone.
_TCP_PROBES = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}
_EXCERPT_TIMEOUT = 3
# So much at once is no live token.
BULK_BYTES = 4 * KIB

_IDEMPOTENT = ("GET", "HEAD", "OPTIONS", "PUT", "DELETE")
_HAVE_BODIES = ("POST", "PUT", "PATCH")
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")

# Why a request failed, in fixed words: a library's own may quote the query, a header or the body.
CLOSED = "the upstream closed the connection"
_NOT_HTTP = "the upstream sent something that is not HTTP"
_HEAD_TOO_LARGE = f"the upstream sent more than {MAX_HEAD_BYTES} bytes of headers"
_SILENT = "the upstream fell silent"


class UpstreamLink(asyncio.Protocol):
    """A connection: `transport` is its innermost layer of TLS, if it has any, and `tcp` the socket.

    Reading is paused at the socket. A paused TLS layer drops what it holds when the peer closes.
    """

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = self.tcp = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.tcp.abort()  # it is no answer to the next request

    @property
    def is_open(self) -> bool:
        return not (self.tcp.is_closing() or self.transport.is_closing())

    @property
    def has_sent_all(self) -> bool:
        return not (self.tcp.get_write_buffer_size() or self.transport.get_write_buffer_size())

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        loop = asyncio.get_running_loop()
        secure = await loop.start_tls(self.transport, self, context, server_hostname=host)
        self.transport = cast(asyncio.Transport, secure)

    def set_reading(self, reads: bool) -> None:
        if self.is_open:
            (self.tcp.resume_reading if reads else self.tcp.pause_reading)()


class UpstreamResponse(asyncio.Protocol):
    """One response, from before its head has come until it is closed."""

    def __init__(self, method: str) -> None:
        self.outcome = Outcome()
        self.headers: Headers = []  # named in lower case
        self.ends_by_closing = False
        self.has_begun = False
        self._method = method
        self._link: UpstreamLink | None = None
        self._on_reusable: Callable[[UpstreamLink], object] | None = None
        self._is_over = False
        self._is_reusable = False
        self._parts: list[bytes] = []
        self._head_bytes = 0  # parsed since the last that were of any use
        self._heard_at = 0.0
        self._waiter: asyncio.Future[None] | None = None
        self._shortcut: Callable[[bytes], bool] | None = None
        self._shortcut_stopped = False
        self._parser = httptools.HttpResponseParser(self)
        # As browsers and most clients are.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )

    async def ask(
        self,
        link: UpstreamLink,
        message: list[bytes],
        on_reusable: Callable[[UpstreamLink], object],
    ) -> None:
        """Send a request, and wait for the head. `close` may give the link to `on_reusable`."""
        self._link, self._on_reusable = link, on_reusable
        link.transport.set_protocol(self)
        link.transport.writelines(message)
        try:
            while self.outcome.status is None and not self._is_over:
                await self._wait()
        except BaseException:
            self.close()
            raise

    async def read(
        self, silence: float | None = None, shortcut: Callable[[bytes], bool] | None = None
    ) -> bytes | None:
        """The body's next bytes, or `None` at its end or when `outcome` has a failure.

        The response fails if nothing comes for `silence` seconds. While this waits, each small
        piece goes straight to `shortcut`, which spares it a task switch. When that returns true,
        this returns `b""`, and what that raises, this raises.
        """
        self._shortcut = shortcut
        while not (self._parts or self._is_over or self._shortcut_stopped):
            await self._wait(silence)
        if self._shortcut_stopped:
            self._shortcut_stopped = False
            return b""
        if not self._parts:
            return None
        body = b"".join(self._parts)
        self._parts.clear()
        return body

    async def note_excerpt(self) -> None:
        """Put the body, or its start, in `outcome`. It can still be read."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_EXCERPT_TIMEOUT):
                while not self._is_over and sum(map(len, self._parts)) < CHUNK_BYTES:
                    await self._wait()
        self.outcome.body = b"".join(self._parts)

    def fail(self, failure: Breakage, detail: str) -> None:
        self.outcome.failure, self.outcome.detail = failure, detail
        self.close()

    def close(self) -> None:
        """Let go of the connection. What has come can still be read."""
        self._is_over, self._shortcut = True, None
        self._wake()
        link, self._link = self._link, None
        if link is None:
            return
        if self._is_reusable and self._on_reusable and link.is_open and link.has_sent_all:
            link.transport.set_protocol(link)
            link.set_reading(True)
            self._on_reusable(link)
        else:
            link.tcp.abort()

    # What the event loop calls.

    def data_received(self, data: bytes) -> None:
        self.has_begun, self._heard_at = True, monotonic()
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._is_reusable = False
            if not self._is_over:
                self.fail(Breakage.BROKEN, _NOT_HTTP)
        parts, shortcut, waiter = self._parts, self._shortcut, self._waiter
        if self._is_over:
            self.close()
        elif self._head_bytes > MAX_HEAD_BYTES:
            self.fail(Breakage.BROKEN, _HEAD_TOO_LARGE)
        elif shortcut and waiter and len(data) < BULK_BYTES and not waiter.done():
            body = b"".join(parts)
            parts.clear()
            try:
                if body and shortcut(body):
                    self._shortcut_stopped = True
                    self._wake()
            except Exception as error:
                waiter.set_exception(error)
        else:
            if self._link is not None and (parts or not waiter):
                self._link.set_reading(False)  # until the reader wants more
            self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._is_over:
            return
        if exc is None and self.ends_by_closing:
            self.close()
        else:
            self.fail(Breakage.BROKEN, CLOSED if exc is None else _why_lost(exc))

    # What the parser calls.

    def on_message_begin(self) -> None:
        if self._is_over:
            raise ValueError("a second response")
        self.headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.outcome.status is None:  # or else it is a trailer
            self.headers.append((name.lower().strip(), _CONTROL.sub(b" ", value).rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if not 100 <= status < 600:
            raise ValueError("no status")
        if status < 200:
            return
        self.outcome.status, self.outcome.headers = status, self.headers
        self._head_bytes = 0
        if self._method == "HEAD" or (self._method == "CONNECT" and status < 300):
            # The parser cannot be told that no body follows.
            self._is_over, self._is_reusable = True, self._method == "CONNECT"
        values = dict(self.headers)
        is_chunked = tokens(values.get(b"transfer-encoding", b""))[-1] == b"chunked"
        self.ends_by_closing = not (is_chunked or b"content-length" in values)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._parts.append(body)

    def on_message_complete(self) -> None:
        if self.outcome.status is not None and not self._is_over:
            self._is_over, self._is_reusable = True, self._parser.should_keep_alive()

    async def _wait(self, silence: float | None = None) -> None:
        if self._link is not None:
            self._link.set_reading(True)
        waiter = self._waiter = asyncio.get_running_loop().create_future()
        self._heard_at = monotonic()
        try:
            while silence is not None and not waiter.done():
                if (left := self._heard_at + silence - monotonic()) > 0:
                    await asyncio.wait([waiter], timeout=left)
                else:
                    self.fail(Breakage.SILENT, _SILENT)
            await waiter
        finally:
            self._waiter = None

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class _TunnelRefused(OSError):
    pass


class Pool:
    """Sends requests to the upstream, over as many connections as it takes."""

    def __init__(self, upstream: Upstream) -> None:
        self._origin = upstream.origin
        self._proxy = proxy = upstream.proxy
        self._is_tunnelled = proxy is not None and self._origin.scheme == "https"
        self._first_hop = proxy.origin if proxy else self._origin
        self._idle: dict[UpstreamLink, asyncio.TimerHandle] = {}
        if "https" in (self._origin.scheme, self._first_hop.scheme):
            _tls_context()  # which takes a while to read the certificates

    async def send(
        self, request: RequestHead, body: bytes = b"", timeout: float | None = None
    ) -> UpstreamResponse:
        """The response, once its head has come or cannot come. The caller closes it."""
        message = [self._encode(request, len(body)), body]
        response = UpstreamResponse(request.method)
        try:
            async with asyncio.timeout(timeout):
                if (link := self._take_idle()) is not None:
                    await response.ask(link, message, self._keep)
                    if response.has_begun or request.method not in _IDEMPOTENT:
                        return response
                    response = UpstreamResponse(request.method)  # it was closed as we took it
                try:
                    async with asyncio.timeout(_CONNECT_TIMEOUT):
                        link = await self._connect()
                except OSError as error:
                    response.fail(Breakage.UNREACHED, self._why_unreached(error))
                    return response
                await response.ask(link, message, self._keep)
        except TimeoutError:
            response.fail(Breakage.SILENT, _SILENT)
        return response

    def close(self) -> None:
        for link in list(self._idle):
            self._drop(link)

    def _encode(self, request: RequestHead, length: int) -> bytes:
        # Only the URL's path and query are used, so that nothing in a request can choose the host.
        url = urlsplit(request.url)
        target = (url.path or "/") + (url.query and f"?{url.query}")
        headers = [(b"host", self._origin.authority.encode()), *request.headers]
        if length or request.method in _HAVE_BODIES:
            headers.append((b"content-length", b"%d" % length))
        if self._proxy is not None and not self._is_tunnelled:
            target = f"{self._origin}{target}"
            headers += self._proxy.headers
        return encode_head(f"{request.method} {target} HTTP/1.1".encode("latin-1"), headers)

    async def _connect(self) -> UpstreamLink:
        loop, first = asyncio.get_running_loop(), self._first_hop
        addresses = await loop.getaddrinfo(first.host, first.port, type=socket.SOCK_STREAM)
        connection = await aiohappyeyeballs.start_connection(
            addresses, happy_eyeballs_delay=_NEXT_ADDRESS_DELAY, socket_factory=_probing_socket
        )
        _, link = await loop.create_connection(UpstreamLink, sock=connection)
        try:
            if first.scheme == "https":
                await link.start_tls(_tls_context(), first.host)
            if self._proxy is not None and self._is_tunnelled:
                await self._open_tunnel(link, self._proxy)
                await link.start_tls(_tls_context(), self._origin.host)
            if not link.is_open:
                raise ConnectionResetError
        except BaseException:
            link.tcp.abort()
            raise
        return link

    async def _open_tunnel(self, link: UpstreamLink, proxy: Proxy) -> None:
        target = self._origin.host_and_port.encode()
        head = encode_head(b"CONNECT %b HTTP/1.1" % target, [(b"host", target), *proxy.headers])
        response = UpstreamResponse("CONNECT")
        await response.ask(link, [head], lambda _: None)
        status = response.outcome.status
        if status is None or status >= 300 or not link.is_open:
            raise _TunnelRefused(f"the proxy answered {status or 'nothing'} to CONNECT")

    def _why_unreached(self, error: OSError) -> str:
        is_proxys = self._proxy is not None and not isinstance(error, ssl.SSLError | TimeoutError)
        match error:
            case _TunnelRefused():
                return str(error)
            case socket.gaierror():
                reason = "its name cannot be resolved"
            case ssl.SSLCertVerificationError():
                reason = "its TLS certificate is not trusted"
            case ssl.SSLError():
                reason = "the TLS handshake failed"
            case TimeoutError():
                reason = "the connection timed out"
            case _:
                reason = os.strerror(error.errno).lower() if error.errno else "no connection"
        return f"the proxy failed: {reason}" if is_proxys else reason

    def _keep(self, link: UpstreamLink) -> None:
        self._idle[link] = asyncio.get_running_loop().call_later(_IDLE_TIMEOUT, self._drop, link)

    def _take_idle(self) -> UpstreamLink | None:
        while self._idle:
            link, timer = self._idle.popitem()
            timer.cancel()
            if link.is_open:
                return link
        return None

    def _drop(self, link: UpstreamLink) -> None:
        self._idle.pop(link).cancel()
        link.tcp.abort()


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def _why_lost(error: Exception) -> str:
    if isinstance(error, ConnectionResetError | BrokenPipeError):
        return "the upstream reset the connection"
    if isinstance(error, TimeoutError):
        return "the upstream's machine stopped answering"
    return "the connection to the upstream broke"


def _probing_socket(address: tuple[Any, ...]) -> socket.socket:
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_PROBES.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection
