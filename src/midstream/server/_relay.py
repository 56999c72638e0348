"""A streaming reverse proxy to one upstream. The middleware around it makes streams resumable.

Towards its upstream the relay is a client like midstream's own, and drives the same policy. So it
looks a request up after a cut before the headers, resumes a stream that the upstream keeps, and
passes a cancellation on. Whether an answer is whole is left to the middleware.
"""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic
from typing import Any

from midstream.agent.interface import format_of_call
from midstream.asgi.delivery import Interrupt, finish, until_disconnect
from midstream.asgi.exchange import CAUSE, DIRECT_RECORD, FORMAT
from midstream.asgi.messages import App, Receive, Scope, Send, audience, header
from midstream.client.policy import (
    Answered,
    Attempt,
    Breakage,
    Cancellation,
    Inquiry,
    KnownServers,
    PolicyOptions,
    RequestHead,
    Resumption,
    Unresumable,
    resumption_for,
)
from midstream.errors import MidstreamError
from midstream.formats import strip_for_google
from midstream.hub.interface import keep, wait_until
from midstream.server._answer import EventBody, has_events, relayed_headers
from midstream.server._http import end_to_end, error_response, tokens, without
from midstream.server._outbound import Pool, UpstreamResponse
from midstream.server._upstream import Upstream
from midstream.sse import wire

logger = logging.getLogger("midstream.server")

# What a shutdown gives the cancellations that it causes.
_LAST_CANCELLATIONS = 3

_OUTSIDE = error_response(400, "invalid_target", "The request's path leads outside the upstream.")
_SERVICE_WORKER = error_response(403, "forbidden_worker", "A service worker is not relayed.")
_SHUTTING_DOWN = error_response(503, "shutting_down", "The relay is shutting down.")


class Relay:
    """An ASGI app. It stops the upstream's request when it gets its `http.disconnect`."""

    def __init__(self, upstream: Upstream, max_body_bytes: int, max_event_bytes: int) -> None:
        self.upstream = upstream
        self.pool = Pool(upstream)
        self.policy = PolicyOptions(max_event_bytes=max_event_bytes, check_endings=False)
        self.known_servers = KnownServers()
        self._max_body_bytes = max_body_bytes
        self._is_closed = False
        self._under_way: set[Interrupt] = set()
        self._cancellations: set[asyncio.Future[Any]] = set()

    async def close(self) -> None:
        """Break off every request. Those without an answer yet get a 503."""
        self._is_closed = True
        for interrupt in self._under_way:
            interrupt.fire()
        await wait_until(lambda: not (self._under_way or self._cancellations), _LAST_CANCELLATIONS)
        self.pool.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (own_answer := await self._relay(scope, receive, send)) is not None:
            await own_answer(scope, receive, send)

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> App | None:
        """Pass the upstream's answer on, or else return the relay's own."""
        if (url := self.upstream.url_for(scope)) is None:
            return _OUTSIDE
        if header(scope, b"service-worker") is not None:
            return _SERVICE_WORKER  # it would see the console's requests
        forwarding = _Forwarding(self, scope, send, url)
        if not await forwarding.read_body(receive, self._max_body_bytes):
            message = f"A request's body may have at most {self._max_body_bytes} bytes."
            return error_response(413, "request_too_large", message)
        if self._is_closed:
            return _SHUTTING_DOWN
        is_whole = False
        async with until_disconnect(receive) as interrupt:
            self._under_way.add(interrupt)
            try:
                is_whole = await forwarding.run()
            finally:
                self._under_way.discard(interrupt)
                if (cancellation := forwarding.close()).attempt is not None:
                    keep(self._cancellations, self._cancel(cancellation))
        if is_whole:
            await finish(send)
        # Left unfinished, a stream is failed and any other response loses its connection.
        if forwarding.has_answered:
            return None
        return _SHUTTING_DOWN if self._is_closed else forwarding.own_answer

    async def follow_up(self, attempt: Attempt) -> UpstreamResponse:
        """Send a request that the policy has made, and read the answer unless it is a stream."""
        await asyncio.sleep(attempt.delay)
        request = attempt.request.with_header("accept-encoding", b"identity")
        response = await self.pool.send(request, timeout=attempt.timeout)
        if not response.outcome.is_stream:
            try:
                await response.note_excerpt()
            finally:
                response.close()
        return response

    async def _cancel(self, cancellation: Cancellation) -> None:
        while (attempt := cancellation.attempt) is not None:
            response = await self.follow_up(attempt)
            response.close()
            cancellation.heard(response.outcome)


class _Forwarding:
    """One request's way to the upstream, and its answer's way back over any number of connections.

    `own_answer` is for a client that is still there and gets nothing from the upstream.
    """

    def __init__(self, relay: Relay, scope: Scope, send: Send, url: str) -> None:
        self.has_answered = False
        self.own_answer: App | None = None
        self._relay = relay
        self._scope = scope
        self._send = send
        self._request = _as_forwarded(scope, url)
        self._body: bytes | None = None  # until the upstream has it; `None` if it was cut
        self._responses: list[UpstreamResponse] = []  # those that may be open
        self._in_charge: Inquiry | Resumption | None = None

    async def read_body(self, receive: Receive, limit: int) -> bool:
        """Read all of it, so that the upstream sees none that is cut. False if it is too large."""
        declared = int(header(self._scope, b"content-length") or 0)
        body = bytearray()
        while max(declared, len(body)) <= limit:
            message = await receive()
            if message["type"] == "http.disconnect":
                return True
            body += message.get("body", b"")
            if len(body) <= limit and not message.get("more_body"):
                self._body = bytes(body)
                return True
        return False

    async def run(self) -> bool:
        """Returns whether the client has been sent the whole of the upstream's answer."""
        if self._body is None:
            return False
        self._scope[FORMAT] = format_of_call(self._scope, self._body)
        response = await self._ask(self._body)
        self._body, outcome, upstream = None, response.outcome, self._relay.upstream
        if outcome.status is None:
            problem = (
                "is unreachable" if outcome.failure is Breakage.UNREACHED else "gave no answer"
            )
            logger.error("The upstream %s %s: %s", upstream, problem, outcome.detail)
            message = f"The upstream server {problem}: {outcome.detail}."
            self.own_answer = error_response(502, "upstream_unreachable", message)
            return False
        is_stream = has_events(response) and self._request.method not in ("HEAD", "OPTIONS")
        resumption = self._resumption(response) if is_stream else None
        headers = relayed_headers(response, self._scope, upstream, self._request.url)
        self.has_answered = True
        await self._send(
            {"type": "http.response.start", "status": outcome.status, "headers": headers}
        )
        if resumption is not None:
            cause = await self._copy_resuming(response, resumption)
        else:
            await (self._copy_events(response) if is_stream else self._copy(response))
            cause = outcome.detail
        if cause:
            self._scope[CAUSE] = cause
            logger.error("An answer of %s broke off: %s", upstream, cause)
        return not cause

    def close(self) -> Cancellation:
        """Close the connections, and say what else it takes to stop the model."""
        while self._responses:
            self._responses.pop().close()
        return self._in_charge.cancellation() if self._in_charge else Cancellation()

    async def _ask(self, body: bytes) -> UpstreamResponse:
        """The upstream's answer. A POST is sent again only if the upstream says that it may be."""
        relay, request = self._relay, self._request
        key = request.header(wire.KEY_HEADER).decode("latin-1")
        if not (request.method == "POST" and wire.is_client_key(key)):
            return self._hold(await relay.pool.send(request, body))
        # The inquiry makes a key. The client's is bound to our stream, perhaps in the same store.
        request = request.with_header(wire.KEY_HEADER, b"")
        inquiry = self._in_charge = Inquiry(request, relay.policy, relay.known_servers, monotonic())
        step: Attempt | Answered = inquiry.first
        while isinstance(step, Attempt):
            if step.request.method == "POST":
                await asyncio.sleep(step.delay)
                posted = response = self._hold(await relay.pool.send(step.request, body))
                if inquiry.needs_body(response.outcome):
                    await response.note_excerpt()
            else:
                response = await relay.follow_up(step)
                self._responses[1:] = [response]
            step = inquiry.heard(response.outcome, monotonic())
            if response is not posted and step is not Answered.NOW:
                response.close()
        self._request = inquiry.post
        if step is Answered.NEVER:
            return posted
        if response is not posted and response.outcome.status == 204:  # it ended without an event
            response.outcome.status, response.ends_by_closing = 200, False
        return response

    def _hold(self, response: UpstreamResponse) -> UpstreamResponse:
        """Make this the only open response."""
        for earlier in self._responses:
            earlier.close()
        self._responses = [response]
        return response

    def _resumption(self, response: UpstreamResponse) -> Resumption | None:
        relay, request, outcome = self._relay, self._request, response.outcome
        relay.known_servers.note(request, outcome)
        resumption = self._in_charge = resumption_for(request, outcome, relay.policy, monotonic())
        return resumption

    async def _copy(self, response: UpstreamResponse) -> None:
        while (chunk := await response.read()) is not None:
            await self._pass_on(chunk)

    async def _copy_events(
        self,
        response: UpstreamResponse,
        feed: Callable[[bytes], bytes] | None = None,
        silence: float | None = None,
    ) -> None:
        body, scope = EventBody(response, silence), self._scope
        scope.setdefault(DIRECT_RECORD, None)
        while (chunk := await body.read(_feeding(feed, scope[DIRECT_RECORD]))) is not None:
            await self._pass_on(feed(chunk) if feed and chunk else chunk)

    async def _copy_resuming(self, response: UpstreamResponse, resumption: Resumption) -> str:
        """Returns why the stream broke off for good, if it did."""
        # Google's SDKs must not get the upstream's ids, even where the middleware stands aside.
        strips = resumption.is_midstream and audience(self._scope).data_only
        for_client = strip_for_google if strips else bytes
        try:
            while True:
                if has_events(response):
                    await self._copy_events(
                        response,
                        lambda chunk: for_client(resumption.feed(chunk)),
                        resumption.silence,
                    )
                step = resumption.disconnected(response.outcome, monotonic())
                if not isinstance(step, Attempt):
                    break
                response.close()
                response = self._hold(await self._relay.follow_up(step))
        except MidstreamError as error:
            await self._pass_on(for_client(b"".join(error.events)))
            if isinstance(error, Unresumable) and error.status:  # whose text quotes the upstream
                return f"the upstream's stream was cut, and resuming it got status {error.status}"
            return str(error)
        if step is None:
            return response.outcome.detail
        await self._pass_on(for_client(step))
        return ""

    async def _pass_on(self, chunk: bytes) -> None:
        await self._send({"type": "http.response.body", "body": chunk, "more_body": True})


def _feeding(
    feed: Callable[[bytes], bytes] | None, record: Callable[[bytes], bool] | None
) -> Callable[[bytes], bool] | None:
    if feed is None or record is None:
        return record
    return lambda chunk: record(feed(chunk))


def _as_forwarded(scope: Scope, url: str) -> RequestHead:
    headers = without(end_to_end(scope["headers"]), b"host", b"content-length", b"expect")
    request = RequestHead(scope["method"], url, headers)
    if accepted := request.header("accept-encoding"):
        # The answer may be a stream, which the relay must be able to read.
        readable = b"gzip" if b"gzip" in tokens(accepted) else b"identity"
        request = request.with_header("accept-encoding", readable)
    if audience(scope).data_only:
        # An upstream that is midstream then sends the ids that the relay resumes with.
        client = request.header(wire.GOOGLE_HEADER) + b" " + wire.CLIENT_TOKEN.encode()
        request = request.with_header(wire.GOOGLE_HEADER, client)
    return request
