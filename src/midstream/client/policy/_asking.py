"""Asking once: from sending a POST to having its response's headers.

The POST carries a key. If its connection is cut, or a gateway answers in the server's place, the
server may or may not be working on it, so the key is looked up. The server gives the stream, says
that it is pending, or says that the key is unused and bars it. Only that last answer lets the POST
go out again. When nothing can be learned, the caller gets what it would have got without us.
"""

from enum import Enum, auto

from midstream.client.policy._messages import (
    LONGEST_WAIT,
    Attempt,
    Breakage,
    Outcome,
    RequestHead,
    describe,
    location,
    origin,
    with_query,
)
from midstream.client.policy._retries import (
    CANCEL_TIMEOUT,
    FIRST_DELAY,
    Backoff,
    Cancellation,
    PolicyOptions,
    Reconnect,
)
from midstream.sse import wire

# How long look-ups go on, and how long one may take, at a server that may not be midstream.
BRIEF_PATIENCE = 2.0
BRIEF_TIMEOUT = 3.0
BRIEF_CANCEL_TIMEOUT = 1.0
LOOK_UP_TIMEOUT = 10.0

MAX_KNOWN = 1024

_GATEWAY_ERRORS = frozenset({502, 503, 504})
# A topic's route that answers 503 before it starts a stream leaves its key unused too, each time.
_MAX_GATEWAY_ERRORS = 4
_KEY_NEWS = (wire.KEY_PENDING, wire.KEY_ANSWERED, wire.KEY_UNUSED)


class KnownServers:
    """The origins that have lately shown themselves to be midstream's."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def note(self, request: RequestHead, outcome: Outcome) -> None:
        if outcome.header(wire.LOCATION_HEADER) or outcome.error_type in _KEY_NEWS:
            if len(self._names) >= MAX_KNOWN:
                self._names.clear()
            self._names.add(origin(request.url))

    def forget_origin(self, request: RequestHead) -> None:
        self._names.discard(origin(request.url))

    def has_origin(self, request: RequestHead) -> bool:
        return origin(request.url) in self._names


class Answered(Enum):
    """How an inquiry ends."""

    NOW = auto()  # The last response is the answer.
    NEVER = auto()  # The last POST's own response or error stands.


class _Stage(Enum):
    POSTING = auto()
    LOOKING_UP = auto()
    UNSETTLED = auto()  # Given up, while the server may be working on it.
    OPAQUE = auto()  # Given up at a server that does not say what became of the key.
    SETTLED = auto()


class Inquiry:
    """One POST, whose body can be sent again, until its answer is found or given up.

    It gets a key unless it has one of our form. One with another key is not for an inquiry.
    `read_timeout` is the caller's limit on the wait for the headers. `joins` is an earlier try of
    the same request, whose fate is unknown and whose key this one takes over.

    `post` is the latest POST. A driver whose library has redirected it, or added credentials, puts
    what was really sent there before it calls `heard`.
    """

    def __init__(
        self,
        request: RequestHead,
        options: PolicyOptions,
        servers: KnownServers,
        now: float,
        read_timeout: float | None = None,
        joins: "Inquiry | None" = None,
    ) -> None:
        self._request = self.post = request
        self._options = options
        self._servers = servers
        self._read_timeout = read_timeout or LONGEST_WAIT
        self._backoff = Backoff(BRIEF_PATIENCE)
        self._attempts = 0
        self._gateway_errors = 0
        self._stage = _Stage.POSTING
        self.first = self._post(joins.key if joins else self.key or wire.generate_key(), now, 0.0)
        self._joined = joins is not None
        if joins:
            self._key_sent_at: float = joins._key_sent_at

    @property
    def key(self) -> str:
        return self.post.header(wire.KEY_HEADER).decode("latin-1")

    @property
    def fate_unknown(self) -> bool:
        """Whether it was given up though it may have arrived, so that a retry should join it."""
        return self._stage in (_Stage.UNSETTLED, _Stage.OPAQUE)

    def needs_body(self, outcome: Outcome) -> bool:
        """Whether the driver must read this response's body, and keep it for its caller."""
        if self._stage is _Stage.POSTING:
            return outcome.status in _GATEWAY_ERRORS or (self._joined and outcome.status == 409)
        return outcome.status is not None and outcome.status != 200

    def heard(self, outcome: Outcome, now: float) -> Attempt | Answered:
        """Take the outcome of the last attempt, and say what follows."""
        self._servers.note(self.post, outcome)
        if self._stage is _Stage.POSTING:
            return self._after_post(outcome, now)
        if self._stage is _Stage.LOOKING_UP:
            return self._after_look_up(outcome, now)
        return Answered.NEVER

    def cancellation(self) -> Cancellation:
        """How to stop the model, or bar a request that is still on its way. It ends the inquiry."""
        stage, self._stage = self._stage, _Stage.SETTLED
        if stage in (_Stage.SETTLED, _Stage.OPAQUE) or not self._options.cancel_on_close:
            return Cancellation()
        is_midstream = self._servers.has_origin(self.post)
        if not self.key or (stage is _Stage.UNSETTLED and not is_midstream):
            return Cancellation()
        query = {wire.STREAM_PARAMETER: wire.BY_KEY, wire.STOP_PARAMETER: "1"}
        stop = self._follow_up("GET", with_query(self.post.url, **query))
        timeout = CANCEL_TIMEOUT if is_midstream else BRIEF_CANCEL_TIMEOUT
        return Cancellation(Attempt(stop, timeout=timeout), is_midstream=is_midstream)

    def _after_post(self, outcome: Outcome, now: float) -> Attempt | Answered:
        if self._joined and outcome.failure is Breakage.UNREACHED:
            return self._end(_Stage.UNSETTLED)
        was_cut = outcome.status is None and outcome.failure in (Breakage.BROKEN, Breakage.SILENT)
        # After a redirect or within an auth flow, the request that failed may be another one.
        is_ours = self.post.method == "POST" and self.key
        is_pending = outcome.error_type == wire.KEY_PENDING
        if not (is_ours and (was_cut or is_pending or outcome.status in _GATEWAY_ERRORS)):
            return self._end(_Stage.SETTLED, Answered.NOW if outcome.status else Answered.NEVER)
        if outcome.error_type == wire.KEY_UNUSED and not self._joined:
            # The store is down and can keep no mark, but the app may answer all the same. An
            # earlier try of a joined request may be running, though.
            return self._post("", now, 0.0)
        self._stage = _Stage.LOOKING_UP
        self._gateway_errors += outcome.status in _GATEWAY_ERRORS
        return self._look_up_again(outcome, now, at_least=0.0)

    def _after_look_up(self, outcome: Outcome, now: float) -> Attempt | Answered:
        news = outcome.status, outcome.error_type
        is_stream = outcome.header(wire.LOCATION_HEADER) and location(self.post, outcome)
        if is_stream or (outcome.status == 204 and outcome.has_stream_type):
            return self._end(_Stage.SETTLED, Answered.NOW)
        if news == (202, wire.KEY_PENDING):
            if now - self._sent_at >= self._read_timeout:
                return self._end(_Stage.UNSETTLED)
            self._backoff.end_outage()
            return self._look_up(now, FIRST_DELAY)
        if news == (404, wire.KEY_UNUSED):
            if self._gateway_errors == _MAX_GATEWAY_ERRORS:
                return self._end(_Stage.SETTLED)
            delay = self._wait("the request did not arrive", now, at_least=0.0)
            if delay is None:
                return self._end(_Stage.SETTLED)
            return self._post(wire.generate_key(), now + delay, delay)
        if news == (409, wire.KEY_ANSWERED):
            return self._end(_Stage.SETTLED)
        if outcome.status is None and outcome.failure is not Breakage.INVALID:
            return self._look_up_again(outcome, now, at_least=0.0)
        if outcome.status in _GATEWAY_ERRORS or outcome.failure is Breakage.BROKEN:
            return self._look_up_again(outcome, now, outcome.retry_after)
        return self._end(_Stage.OPAQUE)

    def _look_up_again(self, outcome: Outcome, now: float, at_least: float) -> Attempt | Answered:
        delay = self._wait(describe(outcome), now, at_least)
        if delay is None:
            # It has had its time, and an SDK's own retries must not wait as long again.
            self._servers.forget_origin(self.post)
            return self._end(_Stage.UNSETTLED)
        return self._look_up(now, delay)

    def _wait(self, reason: str, now: float, at_least: float) -> float | None:
        """The delay before the next attempt, or `None` to give up."""
        patience = self._options.resume_for
        is_known = self._servers.has_origin(self.post)
        self._backoff.patience = patience if is_known else min(patience, BRIEF_PATIENCE)
        if at_least > self._backoff.remaining(now):
            return None
        delay = self._backoff.delay(now, at_least)
        if delay is not None and self._options.on_reconnect:
            self._attempts += 1
            self._options.on_reconnect(Reconnect(self._attempts, delay, reason, ""))
        return delay

    def _post(self, key: str, at: float, delay: float) -> Attempt:
        self._stage = _Stage.POSTING
        self._sent_at = self._key_sent_at = at
        self.post = self._request.with_header(wire.KEY_HEADER, key.encode())
        return Attempt(self.post, delay)

    def _look_up(self, now: float, delay: float) -> Attempt:
        age = f"{now + delay - self._key_sent_at:.3f}"
        query = {wire.STREAM_PARAMETER: wire.BY_KEY, wire.AGE_PARAMETER: age}
        timeout = LOOK_UP_TIMEOUT if self._servers.has_origin(self.post) else BRIEF_TIMEOUT
        return Attempt(self._follow_up("GET", with_query(self.post.url, **query)), delay, timeout)

    def _follow_up(self, method: str, url: str) -> RequestHead:
        content_type = self.post.header("content-type")
        return self.post.follow_up(method, url).with_header("Content-Type", content_type)

    def _end(self, stage: _Stage, answered: Answered = Answered.NEVER) -> Answered:
        self._stage = stage
        return answered
