"""One call of `send` until its response is chosen, as both clients see it. Nothing here waits."""

import hashlib
import re
import threading
import time
from contextlib import suppress
from functools import cached_property
from typing import Any

import httpx2

from midstream.client._httpx import FollowUps, NewerCookies, head_of, outcome_of, with_body
from midstream.client.policy import (
    EVENTS,
    Answered,
    Attempt,
    Cancellation,
    Inquiry,
    KnownServers,
    PolicyOptions,
    RequestHead,
    Resumption,
    position_of,
    resumption_for,
)
from midstream.sse import wire
from midstream.sse.fields import parse_number

# The OpenAI and Anthropic SDKs count their tries in this header, and back off between them.
RETRY_COUNT = "x-stainless-retry-count"
FIRST_SDK_DELAY = 0.5
MAX_SDK_DELAY = 8.0
MAX_SDK_RETRY_AFTER = 60.0
SDK_DELAY_MARGIN = 1.5

_ONE_TRY_HEADERS = (b"x-stainless-", b"traceparent", b"tracestate")
_ASKS_FOR_STREAM = re.compile(rb'"stream"\s*:\s*true')


class Ledger:
    """What one client knows beyond a single request. Any thread may use it.

    A request that was given up is not cancelled at once if an SDK is likely to send it again. It
    is parked, so that the next try can take its key over and join the same answer.
    """

    def __init__(self, options: PolicyOptions) -> None:
        self.options = options
        self.servers = KnownServers()
        self.under_way: set[Sending] = set()
        self._parked: dict[bytes, list[Sending]] = {}
        self._lock = threading.Lock()

    def park(self, sending: "Sending") -> None:
        with self._lock:
            self._parked.setdefault(sending.fingerprint, []).append(sending)

    def unpark(self, fingerprint: bytes, only: "Sending | None" = None) -> "Sending | None":
        """Remove and return a parked try of this request, if there is one."""
        with self._lock:
            tries = self._parked.get(fingerprint, [])
            found = next((parked for parked in tries if only in (None, parked)), None)
            if found:
                tries.remove(found)
                if not tries:
                    del self._parked[fingerprint]
            return found

    def unanswered(self) -> "list[Sending]":
        """Every request that a closing client must cancel."""
        with self._lock:
            parked, self._parked = self._parked, {}
        return [*self.under_way.copy(), *(sending for each in parked.values() for sending in each)]


class Sending:
    """Says what to send next, takes what came of it, and ends with a `result` for the caller.

    `arguments` are those of the next `send`, which follows `delay`; `None` when there is none.
    `sent` is the caller's request as it last went out, after any auth flow and redirects.
    """

    def __init__(
        self,
        client: httpx2.Client | httpx2.AsyncClient,
        ledger: Ledger,
        request: httpx2.Request,
        stream: bool,
        options: dict[str, Any],
    ) -> None:
        self._ledger = ledger
        self._cookies = NewerCookies(client.cookies, request)
        self._request = request
        self._options = options
        self._timeouts = request.extensions.get("timeout") or client.timeout.as_dict()
        self._answer: httpx2.Response | Exception | None = None
        self._inquiry: Inquiry | None = None
        self._asked = self.sent = request
        self.arguments: dict[str, Any] | None = None
        self.delay = 0.0

        head = head_of(request)
        google = head.header(wire.GOOGLE_HEADER)
        self.for_google = b"genai" in google.lower()
        if self.for_google:
            head = head.with_header(wire.GOOGLE_HEADER, google + b" " + wire.CLIENT_TOKEN.encode())
        if _takes_key(request, stream):
            is_retry = self._retries and wire.KEY_HEADER not in request.headers
            earlier = ledger.unpark(self.fingerprint) if is_retry else None
            self._inquiry = Inquiry(
                head,
                ledger.options,
                ledger.servers,
                time.monotonic(),
                self._timeouts.get("read"),
                joins=earlier._inquiry if earlier else None,
            )
            head = self._inquiry.first.request
        self._ask(self._copy(head) if self._inquiry or self.for_google else request)

    @cached_property
    def fingerprint(self) -> bytes:
        """What an SDK's tries of one request have in common, their credentials included."""
        request = self._request
        lasting = [h for h in request.headers.raw if not h[0].lower().startswith(_ONE_TRY_HEADERS)]
        digest = hashlib.sha256(repr((str(request.url), lasting)).encode())
        digest.update(request.content)
        return digest.digest()

    @property
    def fate_unknown(self) -> bool:
        return self._inquiry is not None and self._inquiry.fate_unknown

    def park(self) -> float | None:
        """If an SDK's next try should join this one, the seconds within which that would come."""
        if not self.fate_unknown or self._retries is None:
            return None
        self._ledger.park(self)
        delay = min(FIRST_SDK_DELAY * 2.0 ** min(self._retries, 8), MAX_SDK_DELAY)
        if isinstance(self._answer, httpx2.Response):
            delay = max(delay, min(outcome_of(self._answer).retry_after, MAX_SDK_RETRY_AFTER))
        return delay + SDK_DELAY_MARGIN

    def unpark(self) -> bool:
        """Whether it was still parked."""
        return self._ledger.unpark(self.fingerprint, only=self) is not None

    def cancellation(self) -> Cancellation:
        return self._inquiry.cancellation() if self._inquiry else Cancellation()

    @property
    def follow_ups(self) -> FollowUps:
        return FollowUps(self._cookies, self._asked, self.sent, self._options)

    def needs_body(self, response: httpx2.Response) -> bool:
        return self._inquiry is not None and self._inquiry.needs_body(outcome_of(response))

    def heard(self, result: httpx2.Response | httpx2.HTTPError, body: bytes | None = None) -> bool:
        """Take what `arguments` brought. Says whether a response is kept, and must stay open."""
        is_first = self.arguments is not None and self.arguments["request"] is self._asked
        self.arguments = None
        if isinstance(result, httpx2.HTTPError):
            outcome = outcome_of(None, result)
        else:
            outcome = outcome_of(result, body=body or b"")
            self._cookies.note(result)
        if is_first:
            self._answer = result
            with suppress(RuntimeError):  # An error that a hook raised names no request.
                self.sent = result.request
            if isinstance(result, httpx2.Response) and body is not None:
                self._answer = _rewound(result, body)
        if self._inquiry is None:
            return True

        self._inquiry.post = head_of(self.sent)
        step = self._inquiry.heard(outcome, time.monotonic())
        if isinstance(step, Attempt):
            self.delay = step.delay
            if step.request.method == "POST":
                self._ask(self._copy(step.request))
            else:
                self.arguments = self.follow_ups.build(step)
        elif step is Answered.NOW and not is_first:
            self._answer = result
            if outcome.status == 204:
                headers = {"Content-Type": outcome.header("content-type")}
                self._answer = httpx2.Response(
                    200, headers=headers, stream=httpx2.ByteStream(b""), request=self.sent
                )
        return self._answer is result

    def result(self) -> httpx2.Response:
        """The response for the caller, or else its error."""
        # The ledger may keep this object, which must not keep a connection or a traceback.
        answer, self._answer = self._answer, None
        if isinstance(answer, Exception):
            raise answer
        assert answer is not None
        return answer

    def resumption(self, response: httpx2.Response) -> Resumption | None:
        outcome = outcome_of(response)
        if not outcome.is_stream:
            return None
        head = head_of(self.sent)
        self._ledger.servers.note(head, outcome)
        follow = self._request.extensions.get(EVENTS)
        options, timeout = self._ledger.options, self._timeouts.get("read")
        return resumption_for(head, outcome, options, time.monotonic(), timeout, follow)

    @property
    def _retries(self) -> int | None:
        return parse_number(self._request.headers.get(RETRY_COUNT, ""))

    def _ask(self, request: httpx2.Request) -> None:
        self._asked = self.sent = request
        self.arguments = self._options | {"request": request}

    def _copy(self, head: RequestHead) -> httpx2.Request:
        """The caller's request with other headers. Its own must stay fit to be sent again."""
        request = self._request
        copy = httpx2.Request(
            request.method,
            request.url,
            headers=head.headers,
            stream=request.stream,
            extensions=request.extensions | {"timeout": self._timeouts},
        )
        if isinstance(copy.stream, httpx2.ByteStream):
            copy.read()
        return copy


def _takes_key(request: httpx2.Request, stream: bool) -> bool:
    """Whether this is a POST that may start a stream, can be sent again, and has no foreign key."""
    if request.method != "POST" or not isinstance(request.stream, httpx2.ByteStream):
        return False
    headers, body = request.headers, request.read()
    if wire.KEY_HEADER in headers:
        return wire.is_client_key(headers[wire.KEY_HEADER])
    if position_of(headers.get("last-event-id", "").encode()):
        return False
    accepts_stream = "text/event-stream" in headers.get("accept", "").lower()
    return stream or accepts_stream or _ASKS_FOR_STREAM.search(body) is not None


def _rewound(response: httpx2.Response, body: bytes) -> httpx2.Response:
    """A response whose body we have read, as if we had not."""
    unread = with_body(response, httpx2.ByteStream(body), response.request)
    with suppress(RuntimeError):  # Older httpx2 times no response that a transport has read itself.
        unread.elapsed = response.elapsed
    return unread
