"""What a client does about cuts, free of I/O and of any HTTP library.

The policy names each request to make as an `Attempt`. A driver waits for its `delay`, sends it
within its `timeout`, and reports what came of it as an `Outcome`. Times are seconds on any
monotonic clock.

An `Inquiry` gets a POST to its response's headers, by looking its key up after a cut:

    inquiry = Inquiry(RequestHead("POST", url, headers), options, servers, clock(), read_timeout)
    step = inquiry.first                      # Its headers hold the key.
    while isinstance(step, Attempt):
        sleep(step.delay)
        outcome = send(step, body if step.request.method == "POST" else None)
        if inquiry.needs_body(outcome):
            outcome.body = read_it()
        step = inquiry.heard(outcome, clock())

At `Answered.NOW` the last response is the answer, to `inquiry.post`. At `Answered.NEVER` the last
POST's own response or error stands.

A `Resumption` gets the body whole. `resumption_for` gives none for a body that needs no care.

    resumption = resumption_for(inquiry.post, outcome, options, clock(), read_timeout)
    while True:
        if outcome.is_stream:
            for chunk in read(timeout=resumption.silence):   # A failure sets `outcome.failure`.
                deliver(resumption.feed(chunk))
        else:
            outcome.body = its_first_chunk()
        step = resumption.disconnected(outcome, clock())
        if not isinstance(step, Attempt):
            break       # The last bytes to deliver, or `None` if the connection's error stands.
        sleep(step.delay)
        outcome = send(step)

`feed` and `disconnected` raise `Unresumable`, `StreamTruncated` and `EventTooLarge`. Their `events`
hold any bytes to deliver first.

A driver that gives up, or whose caller leaves, asks the one in charge how to stop the model:

    cancellation = inquiry.cancellation()     # Or `resumption.cancellation()`.
    while attempt := cancellation.attempt:
        cancellation.heard(send_and_read(attempt))
"""

from midstream.client.policy._asking import Answered, Inquiry, KnownServers
from midstream.client.policy._messages import (
    LONGEST_WAIT,
    Attempt,
    Breakage,
    Outcome,
    RequestHead,
    describe,
    location,
)
from midstream.client.policy._resuming import EVENTS, Resumption, resumption_for
from midstream.client.policy._retries import Cancellation, PolicyOptions, Reconnect
from midstream.client.policy._trackers import Unresumable, position_of

__all__ = [
    "EVENTS",
    "LONGEST_WAIT",
    "Answered",
    "Attempt",
    "Breakage",
    "Cancellation",
    "Inquiry",
    "KnownServers",
    "Outcome",
    "PolicyOptions",
    "Reconnect",
    "RequestHead",
    "Resumption",
    "Unresumable",
    "describe",
    "location",
    "position_of",
    "resumption_for",
]
