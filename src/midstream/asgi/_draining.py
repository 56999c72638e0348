"""Tells a response that a shutdown broke off from one that finished."""

import signal
import sys

from midstream.asgi._types import Headers

# What sse-starlette puts on every response.
_MARKS = {(b"connection", b"keep-alive"), (b"x-accel-buffering", b"no")}


def was_drained(headers: Headers) -> bool:
    """Whether sse-starlette may have ended the response with these headers in mid-answer.

    On SIGTERM it closes its responses as though they were whole, before ASGI says anything of a
    shutdown. This reads the two flags that it acts on, and changes nothing.
    """
    status = getattr(sys.modules.get("sse_starlette.sse"), "AppStatus", None)
    if status is None or not _MARKS.issubset(headers):
        return False
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    automatic = getattr(status, "enable_automatic_graceful_drain", True)
    return bool(status.should_exit or (automatic and getattr(server, "should_exit", False)))
