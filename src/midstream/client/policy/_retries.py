"""How long to try, how long to wait between attempts, and how to stop what is given up."""

import logging
import random
from collections.abc import Callable
from dataclasses import dataclass

from midstream.client.policy._messages import Attempt, Breakage, Outcome, describe
from midstream.sse.framing import MAX_EVENT_BYTES

logger = logging.getLogger("midstream.client")

FIRST_DELAY = 0.05
MAX_DELAY = 5.0

CANCEL_TIMEOUT = 3.0
CANCEL_TRIES = 3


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
class PolicyOptions:
    """The options that `Client` documents."""

    resume_for: float = 120.0
    cancel_on_close: bool = True
    on_reconnect: Callable[[Reconnect], object] | None = None
    max_event_bytes: int = MAX_EVENT_BYTES
    check_endings: bool = True


class Backoff:
    """The delays of one outage, which begins with the first failure after any progress.

    It does not begin with that progress itself, or a caller who reads slowly would use up the
    time meant for reconnecting.
    """

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self._began: float | None = None
        self._ceiling = 0.0

    def end_outage(self) -> None:
        """Make the next retry immediate, and give it all the patience there is."""
        self._began = None
        self._ceiling = 0.0

    def relax(self) -> None:
        """Go back to the shortest delay, while the outage goes on."""
        self._ceiling = min(self._ceiling, FIRST_DELAY)

    def remaining(self, now: float) -> float:
        return self.patience if self._began is None else self._began + self.patience - now

    def delay(self, now: float, at_least: float = 0.0) -> float | None:
        """The seconds to wait before the next attempt, or `None` to give up."""
        if self._began is None:
            self._began = now + at_least
        if (remaining := self.remaining(now)) <= 0:
            return None
        ceiling = self._ceiling
        self._ceiling = min(MAX_DELAY, max(FIRST_DELAY, 2 * ceiling))
        return min(at_least + random.uniform(ceiling / 2, ceiling), remaining)


class Cancellation:
    """The requests that stop a stream. `attempt` is the next, or `None` when none is left.

    A server that may not be midstream gets one try, and its refusal is no news.
    """

    def __init__(self, attempt: Attempt | None = None, *, is_midstream: bool = True) -> None:
        self.attempt = attempt
        self._is_midstream = is_midstream
        self._tries = CANCEL_TRIES if is_midstream else 1

    def heard(self, outcome: Outcome) -> None:
        """Take the outcome of `attempt`, with its body."""
        status = outcome.status or 0
        cancelled = 200 <= status < 300 or status == 404
        # A quick failure is tried again at once: a new connection may reach another worker.
        passing = status >= 500 or outcome.failure in (Breakage.BROKEN, Breakage.UNREACHED)
        self._tries -= 1
        if cancelled or not (passing and self._tries):
            self.attempt = None
            if not cancelled and self._is_midstream:
                logger.warning("A closed stream could not be cancelled: %s", describe(outcome))
