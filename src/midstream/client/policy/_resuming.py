"""The life of one stream over any number of connections: when to go on, and when to give up."""

from midstream.client.policy._foreign import (
    BackgroundTracker,
    BrowserTracker,
    PassingTracker,
    may_be_background,
)
from midstream.client.policy._messages import (
    LONGEST_WAIT,
    Attempt,
    Breakage,
    Outcome,
    RequestHead,
    describe,
    is_location,
    location,
)
from midstream.client.policy._retries import (
    CANCEL_TIMEOUT,
    Backoff,
    Cancellation,
    PolicyOptions,
    Reconnect,
)
from midstream.client.policy._trackers import BodyTracker, LogTracker, position_of
from midstream.sse import wire

# The request extension in which midstream's clients take the `follow` of `resumption_for`.
EVENTS = "midstream.events"

MISSED_HEARTBEATS = 3
# The least time that an attempt gets, however little patience is left.
SHORTEST_ATTEMPT = 1.0
# A stream without heartbeats that stays open for so long is healthy, even if it says nothing.
HEALTHY_CONNECTION = 10.0

_PASSING_STATUSES = frozenset({408, 425, 429})


def resumption_for(
    request: RequestHead,
    outcome: Outcome,
    options: PolicyOptions,
    now: float,
    read_timeout: float | None = None,
    follow: bool | None = None,
) -> "Resumption | None":
    """The policy for the body of this response, or `None` if that passes through unread.

    Unless `follow` is `None`, another server's stream is reconnected as a browser would, if the
    request is a GET: after a cut, and with `True` after a clean close too.
    """
    if not outcome.is_stream or request.method == "HEAD":
        return None
    url = location(request, outcome)
    tracker: BodyTracker
    # A route that answers with `hub.reply` has heartbeats and marks its end, but has no location.
    if url or outcome.header(wire.HEARTBEAT_HEADER):
        tracker = LogTracker(request, options, url)
    elif follow is not None and request.method == "GET":
        tracker = BrowserTracker(request, options, outcome, follow)
    elif may_be_background(request):
        tracker = BackgroundTracker(request, options, PassingTracker(request, options, outcome))
    elif options.check_endings:
        tracker = PassingTracker(request, options, outcome)
    else:
        return None
    return Resumption(request, outcome, tracker, options, now, read_timeout)


class Resumption:
    """One stream's body. `feed` takes each connection's bytes, and `disconnected` its outcome.

    `silence` is the read timeout for the next connection's body.
    """

    def __init__(
        self,
        request: RequestHead,
        outcome: Outcome,
        tracker: BodyTracker,
        options: PolicyOptions,
        now: float,
        read_timeout: float | None,
    ) -> None:
        self.feed = tracker.feed
        self._request = request
        self._tracker = tracker
        self._options = options
        self._backoff = Backoff(options.resume_for)
        self._connected_at = now
        self._attempts = 0
        self._farthest = 0
        self._reauthenticating = False
        self._is_starter = not (
            is_location(request.url)
            or position_of(request.header("last-event-id"))
            or outcome.header(wire.FOLLOWING_HEADER)
        )

        self.silence = self._dead_silence = read_timeout or LONGEST_WAIT
        if self.is_midstream:
            self._dead_silence = MISSED_HEARTBEATS * outcome.heartbeat
            self.silence = min(self.silence, self._dead_silence)

    @property
    def is_midstream(self) -> bool:
        """Whether the body has midstream's ids and comments."""
        return isinstance(self._tracker, LogTracker)

    def disconnected(self, outcome: Outcome, now: float) -> Attempt | bytes | None:
        """The next attempt; or the body's last bytes; or `None` if the failure is the caller's."""
        step = self._next_step(outcome, now)
        self._tracker.over = not isinstance(step, Attempt)
        return step

    @property
    def cancels(self) -> bool:
        """Whether a close, with what has been fed so far, must cancel the stream.

        Only midstream's are cancelled. A closed connection stops any other, except a background
        response, which is meant to run on.
        """
        tracker = self._tracker
        return (
            self._options.cancel_on_close
            and not tracker.over
            and isinstance(tracker, LogTracker)
            and tracker.location is not None
            and not tracker.complete
            and self._is_starter
        )

    def cancellation(self) -> Cancellation:
        """The requests that a close calls for."""
        tracker = self._tracker
        if not (self.cancels and isinstance(tracker, LogTracker) and tracker.location):
            return Cancellation()
        delete = self._request.follow_up("DELETE", tracker.location)
        delete = delete.with_header("Last-Event-ID", b"")
        return Cancellation(Attempt(delete, 0.0, CANCEL_TIMEOUT, self._reauthenticating))

    def _next_step(self, outcome: Outcome, now: float) -> Attempt | bytes | None:
        tracker, reason = self._tracker, describe(outcome)
        status, at_least = None, 0.0
        if outcome.failure is Breakage.INVALID and not outcome.is_stream:
            raise tracker.give_up(reason)
        if outcome.is_stream:
            if (ending := tracker.ending(clean=outcome.failure is None)) is not None:
                return ending
            at_least = self._weigh_connection(outcome.failure, now - self._connected_at)
        elif outcome.status == 204:
            return wire.END if self.is_midstream else b""
        elif status := outcome.status:
            self._weigh_refusal(status, reason)
            at_least = outcome.retry_after

        if (request := tracker.resume()) is None:
            return None
        tracker.reconnect()
        if (delay := self._backoff.delay(now, at_least)) is None:
            patience = self._options.resume_for
            raise tracker.give_up(f"no progress for {patience:g} s; {reason}", status)
        self._attempts += 1
        if self._options.on_reconnect:
            last_id = tracker.last_id.decode(errors="replace")
            self._options.on_reconnect(Reconnect(self._attempts, delay, reason, last_id))
        self._connected_at = now + delay
        timeout = max(min(self.silence, self._backoff.remaining(now + delay)), SHORTEST_ATTEMPT)
        redirects = isinstance(tracker, BrowserTracker)
        return Attempt(request, delay, timeout, self._reauthenticating, redirects)

    def _weigh_connection(self, failure: Breakage | None, lasted: float) -> float:
        """Credit what a connection brought, and return the least wait before the next."""
        tracker, tail = self._tracker, self._tracker.tail
        is_heartbeat = tail.startswith(b":") and b"\n" in tail
        if tracker.advanced or is_heartbeat or len(tail) > self._farthest:
            self._farthest = len(tail) if tracker.advanced else max(self._farthest, len(tail))
            self._backoff.end_outage()
        elif tail:
            # These bytes came before. An event that never gets through must not loop for ever.
            self._backoff.relax()

        timed_out = failure is Breakage.SILENT
        least_delay = tracker.least_delay(clean=failure is None)
        if not self.is_midstream:
            # Without heartbeats, neither silence nor a feed's empty answer shows a fault.
            is_empty_feed = failure is None and isinstance(tracker, BrowserTracker)
            if timed_out or is_empty_feed or lasted >= HEALTHY_CONNECTION:
                self._backoff.end_outage()
        elif timed_out and self.silence < self._dead_silence and not (tracker.advanced or tail):
            # The caller's read timeout may be too short to see a heartbeat of a healthy stream.
            self.silence = min(2 * self.silence, self._dead_silence)
            self._backoff.end_outage()
        return least_delay

    def _weigh_refusal(self, status: int, reason: str) -> None:
        """Raise if the refusal is final."""
        if status in (401, 403) and not self._reauthenticating:
            # A token may have expired, or a signature may cover the method and the URL.
            self._reauthenticating = True
        # A 200 that is no stream comes from something on the way, such as a captive portal.
        elif status != 200 and status < 500 and status not in _PASSING_STATUSES:
            raise self._tracker.give_up(reason, status)
