"""A streaming reverse proxy to one upstream. `Resumable` around it does the rest."""

import io
import logging
import os
import socket
import zlib
from typing import Any

import aiohttp
from starlette.responses import Response

from midstream.asgi.delivery import until_disconnect
from midstream.asgi.exchange import CAUSE
from midstream.asgi.messages import Receive, Scope, Send, header
from midstream.server._answer import UpstreamAnswer
from midstream.server._http import error_response
from midstream.server._upstream import Upstream, request_headers
from midstream.stores.limits import CHUNK_BYTES

logger = logging.getLogger("midstream.server")

_CONNECT_TIMEOUT = 10
# Under the 5 s after which many servers close an idle connection: a POST cannot be tried again.
_IDLE_TIMEOUT = 4
# A model may be silent for as long as it likes, so TCP has to tell whether its machine is gone.
_TCP_PROBES = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


class OwnAnswer(Exception):
    """The relay answers this request itself."""

    def __init__(self, status: int, type: str, message: str) -> None:
        self.response: Response = error_response(status, type, message)


class Relay:
    """An ASGI app. It stops the upstream's request when it gets its `http.disconnect`."""

    def __init__(self, upstream: Upstream, max_body_bytes: int) -> None:
        self._upstream = upstream
        self._max_body_bytes = max_body_bytes
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_IDLE_TIMEOUT, socket_factory=_probing_socket
            ),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            read_bufsize=CHUNK_BYTES,
            max_line_size=CHUNK_BYTES,
            max_field_size=CHUNK_BYTES,
        )

    async def close(self) -> None:
        """Break off every request. Those without an answer yet get a 503."""
        await self._session.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._ask(scope, receive)
        except OwnAnswer as refusal:
            await refusal.response(scope, receive, send)
            return
        if response is not None:
            async with response:
                await self._pass_on(response, scope, receive, send)

    async def _ask(self, scope: Scope, receive: Receive) -> aiohttp.ClientResponse | None:
        """The upstream's response, or `None` if the client left first."""
        if (url := self._upstream.url_for(scope)) is None:
            raise OwnAnswer(400, "invalid_target", "The request's path leads outside the upstream.")
        if (body := await self._read_body(scope, receive)) is None:
            return None
        try:
            if self._session.closed:
                raise aiohttp.ClientConnectionError
            async with until_disconnect(receive):
                response = await self._session.request(
                    scope["method"],
                    url,
                    headers=request_headers(scope),
                    data=io.BytesIO(body) if body else None,
                    allow_redirects=False,
                )
                if 200 <= response.status < 600:
                    return response
                response.close()
                raise aiohttp.ClientResponseError(response.request_info, ())
        except aiohttp.ClientError as error:
            if self._session.closed:
                raise OwnAnswer(503, "shutting_down", "The relay is shutting down.") from None
            reason = _reason(error)
            logger.error("The upstream %s is unreachable: %s", self._upstream, reason)
            message = f"The upstream server is unreachable: {reason}."
            raise OwnAnswer(502, "upstream_unreachable", message) from None
        return None

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes | None:
        """All of it, so that the upstream never sees a request that turns out too large or cut."""
        limit = self._max_body_bytes
        declared = int(header(scope, b"content-length") or 0)
        body = io.BytesIO()
        while max(declared, body.tell()) <= limit:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body.write(message.get("body", b""))
            if body.tell() <= limit and not message.get("more_body"):
                if body.tell() < declared:  # uvicorn drops the body of an upgrade, such as h2c
                    raise OwnAnswer(400, "invalid_request", "Send the request without Upgrade.")
                return body.getvalue()
        raise OwnAnswer(
            413, "request_too_large", f"A request's body may have at most {limit} bytes."
        )

    async def _pass_on(
        self, response: aiohttp.ClientResponse, scope: Scope, receive: Receive, send: Send
    ) -> None:
        answer = UpstreamAnswer(response, send)
        await send(answer.start)
        try:
            async with until_disconnect(receive):
                await answer.copy()
                await send({"type": "http.response.body"})
        except (aiohttp.ClientError, zlib.error) as error:
            # Left unfinished, a stream is failed and any other response loses its connection.
            scope[CAUSE] = f"the upstream's answer broke off: {_reason(error)}"
            if not self._session.closed:
                logger.error("An answer of %s broke off: %s", self._upstream, _reason(error))


def _reason(error: Exception) -> str:
    """Why, in fixed words: aiohttp's own may quote the query, a header or the payload."""
    match error:
        case aiohttp.ClientConnectorDNSError():
            return "its name cannot be resolved"
        case aiohttp.ClientConnectorCertificateError():
            return "its TLS certificate is not trusted"
        case aiohttp.ClientSSLError():
            return "the TLS handshake failed"
        case TimeoutError():
            return "the connection timed out"
        case OSError(errno=int(number)):
            return os.strerror(number).lower()
        case aiohttp.ClientResponseError():
            return "it does not answer in HTTP"
        case zlib.error():
            return "its compression is broken"
    return "it closed the connection"


def _probing_socket(address: tuple[Any, ...]) -> socket.socket:
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_PROBES.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection
