"""Every decision about a cut stream, for both clients. Nothing here does I/O."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httpx2

from midstream.client import _http
from midstream.client._backoff import Backoff
from midstream.client._cursors import BrowserCursor, Cursor, Gap, LogCursor
from midstream.client._errors import ResumeFailed
from midstream.sse import resume_from
from midstream.sse.wire import END

logger = logging.getLogger("midstream.client")

# The request extension by which `events()` asks for a browser's rules. Its value is `follow`.
EVENTS = "midstream.events"

MISSED_HEARTBEATS = 3
# The least time that an attempt gets, however little patience is left.
SHORTEST_ATTEMPT = 1.0
CANCEL_TIMEOUT = 3.0
CANCEL_TRIES = 3

_PASSING_STATUSES = frozenset({408, 425, 429})
_PHASES = ("connect", "read", "write", "pool")


@dataclass(frozen=True, slots=True)
class Reconnect:
    """An attempt that is about to be made, as `on_reconnect` gets it.

    `attempt` counts from 1 over the whole stream, and `delay` is the wait before it in seconds.
    `reason` says what went wrong, and `last_event_id` where the stream will go on (`""` at its
    start, or if its events have no ids).
    """

    attempt: int
    delay: float
    reason: str
    last_event_id: str


@dataclass(frozen=True, slots=True)
class Settings:
    resume_for: float
    cancel_on_close: bool
    on_reconnect: Callable[[Reconnect], object] | None
    max_event_bytes: int


@dataclass(frozen=True, slots=True)
class Attempt:
    """The arguments of one `send`."""

    request: httpx2.Request
    options: dict[str, Any]


class Resumption:
    """The life of one stream over any number of connections.

    For each connection, a driver calls `connected` with the response and `feed` with its bytes,
    then `disconnected`. That either sets `ending`, raises, or says when to send `next_attempt`.
    """

    def __init__(
        self,
        response: httpx2.Response,
        cursor: Cursor,
        location: str | None,
        settings: Settings,
        options: dict[str, Any],
    ) -> None:
        self.feed = cursor.feed
        self.ending: bytes | None = None
        self._cursor = cursor
        self._location = location
        self._settings = settings
        self._options = options
        self._first = response.request
        self._backoff = Backoff(settings.resume_for)
        self._attempts = 0
        self._farthest = 0
        self._answer: httpx2.Response | None = None
        self._excerpt = b""
        self._reauthenticating = False
        self._cancel_tries = CANCEL_TRIES

        self._timeouts: dict[str, float | None] = dict(self._first.extensions.get("timeout", {}))
        self._silence = self._timeouts.get("read") or _http.LONGEST_WAIT
        self._dead_silence = self._silence
        if isinstance(cursor, LogCursor):
            self._dead_silence = MISSED_HEARTBEATS * _http.heartbeat(response)
            self._silence = min(self._silence, self._dead_silence)

    @classmethod
    def of(
        cls, sent: httpx2.Request, response: httpx2.Response, settings: Settings, **options: Any
    ) -> "Resumption | None":
        """The policy for the response to `sent`, or `None` if it passes through unchanged."""
        if not _http.is_event_stream(response):
            return None
        request = response.request
        last_id = _last_event_id(request)
        url = _http.location(response)
        if request is not sent and request.url.origin != sent.url.origin:
            options["auth"] = httpx2.Auth()  # A redirect led here, and credentials do not follow.
        if url is None:
            follow = sent.extensions.get(EVENTS)
            # A route that answers with `hub.reply` marks its end, but has no location.
            marks_end = "midstream-heartbeat" in response.headers
            if follow is None or not (marks_end or request.method == "GET"):
                return None
            if not marks_end:
                browser = BrowserCursor(last_id, settings.max_event_bytes, follow)
                return cls(response, browser, url, settings, options)
        last_id = last_id if resume_from(last_id) else b""
        cursor = LogCursor(last_id, settings.max_event_bytes, url or "")
        return cls(response, cursor, url, settings, options | {"follow_redirects": False})

    def connected(self, response: httpx2.Response) -> bool:
        """Take a response whose body is unread, and say whether that body is the stream."""
        self._answer = response
        # The transport looks the timeout up when it starts on the body.
        response.request.extensions["timeout"] = {**self._timeouts, "read": self._silence}
        return _http.is_event_stream(response)

    def refused(self, excerpt: bytes) -> None:
        """Take the start of a body that is not the stream."""
        self._excerpt = excerpt

    def disconnected(self, error: Exception | None, now: float) -> float | None:
        """The seconds to wait before `next_attempt`, or `None` if the stream has ended."""
        answer = error.response if isinstance(error, httpx2.HTTPStatusError) else self._answer
        excerpt = self._excerpt
        self._answer, self._excerpt = None, b""
        if isinstance(error, Gap | httpx2.LocalProtocolError):
            raise self._failure(_reason(error)) from None

        status = None
        if answer is None:
            reason, at_least = _reason(error), 0.0
        elif _http.is_event_stream(answer):
            self.ending = self._cursor.ending(clean=error is None)
            reason, at_least = _reason(error), self._weigh_connection(error)
        else:
            status, reason = answer.status_code, _http.describe(answer, excerpt)
            at_least = self._weigh_refusal(answer, reason)
        if self.ending is not None:
            return None
        if self._first.method != "GET" and self._location is None:
            raise self._failure(f"{reason}, and it has no location") from error

        try:
            self._cursor.reconnect()
        except Gap as gap:
            raise self._failure(str(gap)) from error
        delay = self._backoff.delay(now, at_least)
        if delay is None:
            patience = self._settings.resume_for
            raise self._failure(f"no progress for {patience:g} s; {reason}", status) from error
        self._attempts += 1
        if self._settings.on_reconnect:
            self._settings.on_reconnect(Reconnect(self._attempts, delay, reason, self._last_id))
        return delay

    def next_attempt(self, cookies: httpx2.Cookies, now: float) -> Attempt:
        limit = min(self._dead_silence, self._backoff.remaining(now))
        attempt = self._attempt("GET", cookies, max(limit, SHORTEST_ATTEMPT))
        if last_id := self._cursor.last_id.strip():
            headers = attempt.request.headers
            attempt.request.headers = httpx2.Headers([*headers.raw, (b"Last-Event-ID", last_id)])
        return attempt

    @property
    def cancels(self) -> bool:
        """Whether a close, with what has been fed so far, must cancel the stream."""
        return (
            self._settings.cancel_on_close
            and self._cancel_tries > 0
            and self.ending is None
            and isinstance(self._cursor, LogCursor)
            and self._location is not None
            and not self._cursor.complete
            and not _http.is_location(self._first.url)
            and not resume_from(_last_event_id(self._first))
        )

    def cancellation(self, cookies: httpx2.Cookies) -> Attempt:
        return self._attempt("DELETE", cookies, CANCEL_TIMEOUT)

    def cancellation_answered(self, outcome: httpx2.Response | Exception) -> None:
        """A quick failure is tried again at once: a new connection may reach another worker."""
        if isinstance(outcome, Exception):
            problem = type(outcome).__name__
            passing = isinstance(outcome, httpx2.NetworkError | httpx2.RemoteProtocolError)
        else:
            cancelled = outcome.is_success or outcome.status_code == 404
            problem = "" if cancelled else f"status {outcome.status_code}"
            passing = outcome.is_server_error
        self._cancel_tries = self._cancel_tries - 1 if passing else 0
        if problem and not self._cancel_tries:
            logger.warning("A closed stream could not be cancelled: %s", problem)

    def _attempt(self, method: str, cookies: httpx2.Cookies, limit: float) -> Attempt:
        timeout = {phase: min(self._timeouts.get(phase) or limit, limit) for phase in _PHASES}
        url = self._location or str(self._first.url)
        request = _http.follow_up(self._first, method, url, cookies, timeout)
        # The server wants the first request's credentials again, which an auth flow might replace.
        options = {} if self._reauthenticating else {"auth": httpx2.Auth()}
        return Attempt(request, self._options | options)

    def _weigh_connection(self, error: Exception | None) -> float:
        """Credit what a connection brought, and return the least wait before the next."""
        cursor = self._cursor
        tail = cursor.tail
        is_heartbeat = tail.startswith(b":") and b"\n" in tail
        if cursor.advanced or is_heartbeat or len(tail) > self._farthest:
            self._farthest = len(tail) if cursor.advanced else max(self._farthest, len(tail))
            self._backoff.end_outage()
        elif tail:
            # These bytes came before. An event that never gets through must not loop for ever.
            self._backoff.relax()

        timed_out = isinstance(error, httpx2.ReadTimeout)
        if isinstance(cursor, BrowserCursor):
            # Without heartbeats, neither silence nor an empty answer says that anything is wrong.
            if timed_out or error is None:
                self._backoff.end_outage()
        elif timed_out and self._silence < self._dead_silence and not (cursor.advanced or tail):
            # The caller's read timeout may be too short to see a heartbeat of a healthy stream.
            self._silence = min(2 * self._silence, self._dead_silence)
            self._backoff.end_outage()
        return cursor.least_delay(clean=error is None)

    def _weigh_refusal(self, answer: httpx2.Response, reason: str) -> float:
        """Raise for a final refusal, or return the least wait before the next attempt."""
        status = answer.status_code
        if status == 204:
            self.ending = END if isinstance(self._cursor, LogCursor) else b""
        elif status in (401, 403) and not self._reauthenticating:
            # A token may have expired, or a signature may cover the method and the URL.
            self._reauthenticating = True
        # A 200 that is no stream comes from something on the way, such as a captive portal.
        elif status != 200 and status < 500 and status not in _PASSING_STATUSES:
            raise self._failure(reason, status) from None
        return _http.retry_after(answer)

    @property
    def _last_id(self) -> str:
        return self._cursor.last_id.decode(errors="replace")

    def _failure(self, reason: str, status: int | None = None) -> ResumeFailed:
        # What the server has refused, or could not be told, is not worth a cancellation.
        self.ending = b""
        return ResumeFailed(
            f"the stream was cut and cannot be resumed: {reason}",
            request=self._first,
            status_code=status,
            last_event_id=self._last_id,
        )


def _last_event_id(request: httpx2.Request) -> bytes:
    values = (value for name, value in request.headers.raw if name.lower() == b"last-event-id")
    return next(values, b"")


def _reason(error: Exception | None) -> str:
    if error is None:
        return "the server closed the stream"
    if isinstance(error, httpx2.ReadTimeout):
        return "the connection went silent"
    if isinstance(error, httpx2.ReadError | httpx2.RemoteProtocolError):
        return "the connection broke"
    return str(error) or type(error).__name__
