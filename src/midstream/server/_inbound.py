"""The HTTP/1.1 server: clients' connections, and their requests as calls of an ASGI app.

httptools parses. A `ClientConnection` turns what it finds into `ClientRequest`s and answers them in
order, each in a task of its own. A request frames its response: by its length, in chunks, or, for
an HTTP/1.0 client, by closing the connection. It also offers the hub a way to write an event
without waking that task, which is what makes a stream with many readers cheap.

A client has to keep up. One whose request's head is too long gets 431, one that takes too long
over it or falls silent in its body gets 408, and an idle connection is closed.
"""

import asyncio
import logging
import socket
import struct
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from http.client import responses
from typing import Any, cast
from urllib.parse import unquote

import httptools

from midstream.asgi.delivery import DIRECT_WRITE
from midstream.asgi.messages import App, Headers, Message, Scope
from midstream.hub.interface import keep
from midstream.server._http import MAX_HEAD_BYTES, encode_head, error_response, without
from midstream.stores.limits import CHUNK_BYTES

logger = logging.getLogger("midstream.server")

# Longer than proxies and SDKs keep an idle connection, so that they are the ones to close it.
_KEEP_ALIVE = 75
# Closing over unread bytes resets a connection, so the client first gets time to read its answer.
_LINGER = 2

_MALFORMED = error_response(400, "invalid_request", "The request is not valid HTTP/1.1.")
_TOO_SLOW = error_response(408, "request_timeout", "The request did not arrive in time.")
_HEAD_TOO_LARGE = error_response(
    431, "headers_too_large", f"A request's line and headers may have {MAX_HEAD_BYTES} bytes."
)
_CRASHED = error_response(500, "internal_error", "The server failed to answer. Its log says why.")


class HttpServer:
    """Serves `app`. `on_response` is told of each response's status, for the access log."""

    def __init__(
        self, app: App, stall_timeout: float, on_response: Callable[[Scope, int], object]
    ) -> None:
        self.app = app
        self.stall_timeout = stall_timeout
        self.on_response = on_response
        self.connections: set[ClientConnection] = set()
        self.tasks: set[asyncio.Future[Any]] = set()
        self.is_closing = False

    async def start(self, listener: socket.socket) -> None:
        self._accepting = await asyncio.get_running_loop().create_server(
            lambda: ClientConnection(self), sock=listener, backlog=socket.SOMAXCONN
        )

    def close(self) -> None:
        """Take no more connections, and close each one once it has no request."""
        self.is_closing = True
        self._accepting.close()
        for connection in list(self.connections):
            connection.close_if_idle()

    def abort(self) -> None:
        for connection in list(self.connections):
            connection.transport.abort()


class ClientConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, server: HttpServer) -> None:
        self.server = server
        self.writable = asyncio.Event()
        self.writable.set()
        # `None` once nothing more that the client sends can be a request.
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._requests: deque[ClientRequest] = deque()  # the first is being answered
        self._arriving: ClientRequest | None = None  # the one whose body is not whole yet
        self._target = b""
        self._headers: Headers = []
        self._head_bytes = 0  # parsed since the last that were of any use
        self._has_begun_head = False
        self._timer: asyncio.TimerHandle | None = None

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.server.connections.add(self)
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self.server.connections.discard(self)
        self._parser = None
        self._stop_timer()
        self.writable.set()
        while self._requests:
            self._requests.pop().end()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def data_received(self, data: bytes) -> None:
        while data and self._parser is not None:
            room = MAX_HEAD_BYTES - self._head_bytes
            piece, data = data[:room], data[room:]
            self._head_bytes += len(piece)
            try:
                self._parser.feed_data(piece)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade(self._parser) + piece[upgrade.args[0] :] + data
            except httptools.HttpParserError:
                self.refuse(_MALFORMED)
            if self._head_bytes >= MAX_HEAD_BYTES:
                self.refuse(_HEAD_TOO_LARGE)
        if self._has_begun_head and self._timer is None and not self._requests:
            self._await_request()
        self.regulate()

    # What the parser calls.

    def on_message_begin(self) -> None:
        self._target, self._headers, self._has_begun_head = b"", [], True
        self._stop_timer()

    def on_url(self, url: bytes) -> None:
        self._target += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._has_begun_head:  # or else it is a trailer
            self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser = self._parser
        assert parser is not None
        self._head_bytes, self._has_begun_head = 0, False
        self._stop_timer()
        if parser.should_upgrade():
            return
        url, version = httptools.parse_url(self._target), parser.get_http_version()
        method, path = parser.get_method().decode(), url.path or b"/"
        scope = self._scope(method, path, url.query or b"", version, self._headers)
        keep_alive = version == "1.1" and parser.should_keep_alive()
        self._arriving = ClientRequest(self, self.server.app, scope, keep_alive)
        self._enqueue(self._arriving)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if self._arriving is not None:
            self._arriving.add_to_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        request, self._arriving = self._arriving, None
        if request is not None:
            request.complete_body()
            if not request.keep_alive:
                self._parser = None

    # What its requests and the server call.

    def regulate(self) -> None:
        """Read only while what has come is being used."""
        if self.transport.is_closing():
            return
        is_ahead = self._arriving is not None and self._arriving.unread_bytes > CHUNK_BYTES
        if is_ahead or len(self._requests) > 1 or self._head_bytes >= MAX_HEAD_BYTES:
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()

    def refuse(self, response: App) -> None:
        """Answer the request that is arriving with `response`, if it has no answer, and close."""
        if self._parser is None:
            return
        self._parser = None
        self._stop_timer()
        request, self._arriving = self._arriving, None
        if request is not None:
            if request.stage is not Stage.UNANSWERED:
                self.transport.close()
                return
            self._requests.pop().end()
        refusal = ClientRequest(self, response, self._scope("-", b"-", b"", "1.1", []), False)
        self._enqueue(refusal)

    def answered(self, request: "ClientRequest") -> None:
        """Go on after the first request's response."""
        self._requests.popleft()
        if not request.body_is_whole:
            self._parser = self._arriving = None
            with suppress(OSError, RuntimeError):
                self.transport.write_eof()
            self._set_timer(_LINGER, self.transport.close)
        elif self.server.is_closing or not request.keep_alive:
            self.transport.close()
        elif self._requests:
            keep(self.server.tasks, self._requests[0].answer())
        else:
            self._await_request()
        self.regulate()

    def close_if_idle(self) -> None:
        if not self._requests:
            self.transport.close()

    def reset_on_close(self, resets: bool) -> None:
        """Choose how the system closes the connection, even if this process is killed."""
        linger = struct.pack("HH" if sys.platform == "win32" else "ii", resets, 0)
        with suppress(OSError, AttributeError):  # it is closed already
            connection = self.transport.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)

    def _decline_upgrade(self, parser: httptools.HttpRequestParser) -> bytes:
        """The head without its offer, for a new parser. This one took the body for, say, HTTP/2."""
        method, version = parser.get_method(), parser.get_http_version().encode()
        if method == b"CONNECT":
            self.refuse(_MALFORMED)
            return b""
        self._parser = httptools.HttpRequestParser(self)
        first_line = b"%b %b HTTP/%b" % (method, self._target, version)
        return encode_head(first_line, without(self._headers, b"upgrade"))

    def _scope(
        self, method: str, path: bytes, query: bytes, version: str, headers: Headers
    ) -> Scope:
        return {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": version,
            "method": method,
            "scheme": "http",
            "path": unquote(path.decode("ascii")),
            "raw_path": path,
            "query_string": query,
            "headers": headers,
            "client": (self.transport.get_extra_info("peername") or ("", 0))[:2],
        }

    def _enqueue(self, request: "ClientRequest") -> None:
        self._requests.append(request)
        if len(self._requests) == 1:
            keep(self.server.tasks, request.answer())

    def _await_request(self) -> None:
        if self._has_begun_head:
            self._set_timer(self.server.stall_timeout, lambda: self.refuse(_TOO_SLOW))
        else:
            self._set_timer(_KEEP_ALIVE, self.transport.close)

    def _set_timer(self, seconds: float, action: Callable[[], object]) -> None:
        self._stop_timer()
        self._timer = asyncio.get_running_loop().call_later(seconds, action)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


class Stage(Enum):
    UNANSWERED = auto()
    ANSWERING = auto()
    OVER = auto()  # the response is whole, or its connection is gone


class Framing(Enum):
    """How the client tells where a response's body ends."""

    NO_BODY = auto()
    LENGTH = auto()
    CHUNKS = auto()
    CLOSING = auto()


class ClientRequest:
    """One request and its response: the `receive` and `send` of one call of `app`."""

    def __init__(
        self, connection: ClientConnection, app: App, scope: Scope, keep_alive: bool
    ) -> None:
        self.stage = Stage.UNANSWERED
        self.keep_alive = keep_alive
        self.body_is_whole = False
        self._connection = connection
        self._transport = connection.transport
        self._app = app
        self._scope = scope
        self._framing = Framing.NO_BODY
        self._unread = bytearray()
        self._app_has_body = False
        self._changed = asyncio.Event()
        self._awaits_continue = scope["http_version"] == "1.1" and any(
            name == b"expect" and value.lower() == b"100-continue"
            for name, value in scope["headers"]
        )

    @property
    def unread_bytes(self) -> int:
        return len(self._unread)

    def add_to_body(self, part: bytes) -> None:
        self._unread += part
        self._changed.set()

    def complete_body(self) -> None:
        self.body_is_whole = True
        self._changed.set()

    def end(self) -> None:
        self.stage = Stage.OVER
        self._changed.set()

    async def answer(self) -> None:
        scope = self._scope
        scope[DIRECT_WRITE] = None if scope["method"] == "HEAD" else self._write_at_once
        try:
            await self._app(scope, self._receive, self._send)
        except Exception:
            logger.exception("A request could not be answered")
        finally:
            del scope[DIRECT_WRITE]  # or only the garbage collector could free either
        if self.stage is Stage.UNANSWERED:
            await _CRASHED(scope, self._receive, self._send)
        elif self.stage is Stage.ANSWERING:
            self._transport.close()  # before the body's end, which the client can tell

    async def _receive(self) -> Message:
        if self._awaits_continue and self.stage is Stage.UNANSWERED:
            self._awaits_continue = False
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while self.stage is not Stage.OVER:
            if self._unread or (self.body_is_whole and not self._app_has_body):
                body, self._app_has_body = bytes(self._unread), self.body_is_whole
                self._unread.clear()
                self._connection.regulate()
                return {"type": "http.request", "body": body, "more_body": not self.body_is_whole}
            self._changed.clear()
            if self.body_is_whole:
                await self._changed.wait()
            elif not await self._more_arrives():
                break
        return {"type": "http.disconnect"}

    async def _more_arrives(self) -> bool:
        try:
            async with asyncio.timeout(self._connection.server.stall_timeout):
                await self._changed.wait()
        except TimeoutError:
            # An answer that has begun may need no body, and its client may rightly send none.
            if not self._changed.is_set() and self.stage is Stage.UNANSWERED:
                self._connection.refuse(_TOO_SLOW)
                return False
        return True

    async def _send(self, message: Message) -> None:
        if not self._connection.writable.is_set():
            await self._connection.writable.wait()
        if self.stage is Stage.UNANSWERED:
            self._begin(message["status"], list(message.get("headers", ())))
        elif self.stage is Stage.ANSWERING:
            body, is_last = message.get("body", b""), not message.get("more_body")
            if self._framing is Framing.CHUNKS:
                chunk = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
                self._write(chunk + b"0\r\n\r\n" if is_last else chunk)
            elif self._framing is not Framing.NO_BODY:
                self._write(body)
            if is_last:
                await self._finish()

    async def _finish(self) -> None:
        if self._framing is Framing.CLOSING:
            await self._connection.writable.wait()  # until the system has every byte
            self._connection.reset_on_close(False)
        if self.stage is Stage.ANSWERING:
            self.end()
            self._connection.answered(self)

    def _begin(self, status: int, headers: Headers) -> None:
        server, scope = self._connection.server, self._scope
        if scope["method"] == "HEAD" or status in (204, 304):
            self._framing = Framing.NO_BODY
        elif any(name == b"content-length" for name, _ in headers):
            self._framing = Framing.LENGTH
        elif scope["http_version"] == "1.1":
            self._framing = Framing.CHUNKS
            headers.append((b"transfer-encoding", b"chunked"))
        else:
            # Any close but the one at the end must be a reset, or a cut would pass for whole.
            self._framing = Framing.CLOSING
            self._connection.reset_on_close(True)
            self._transport.set_write_buffer_limits(0)
        if not (self.keep_alive and self.body_is_whole and not server.is_closing):
            self.keep_alive = False
            headers.append((b"connection", b"close"))
        first_line = f"HTTP/1.1 {status} {responses.get(status, '')}"
        self._write(encode_head(first_line.encode(), headers))
        self.stage = Stage.ANSWERING
        server.on_response(scope, status)

    def _write(self, data: bytes) -> None:
        if data and not self._transport.is_closing():
            self._transport.write(data)

    def _write_at_once(self, data: bytes) -> bool:
        """Add to the body, unless the client is behind or would have to hold much."""
        transport = self._transport
        if len(data) > CHUNK_BYTES or transport.is_closing() or transport.get_write_buffer_size():
            return False
        is_chunked = self._framing is _CHUNKS
        transport.write(b"%x\r\n%b\r\n" % (len(data), data) if is_chunked else data)
        return True


_CHUNKS = Framing.CHUNKS  # Python 3.11 is slow to look a member up
