"""A stream as an HTTP response: its status, its headers, and the bytes of its body.

`_body` holds the rules for every reader of every framework. It yields frames as they come and
a heartbeat in each silence, and closes in one of three ways:

- The stream has ended: its error event, if it has one, and the end mark.
- It went away under the reader: an error without an id, and the end mark.
- The reader is dropped, since it stalled or this worker has lost the store: the rest of the frame
  that it is in, a `reader_dropped` error and no end mark. The body then raises, so that the server
  cuts the connection. The error is needed too, since some middleware turns a cut into a clean end.
  A reader that the app no longer allows gets that error too, and is refused when it resumes.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Protocol

from midstream.errors import (
    EventsExpired,
    InvalidEventId,
    InvalidStore,
    MidstreamError,
    ReaderStalled,
    StoreUnavailable,
    UnknownStream,
)
from midstream.formats import Audience, Format, strip_for_google
from midstream.hub._cursor import LARGE_BYTES, Failure
from midstream.sse import wire
from midstream.sse.encoding import encode_json
from midstream.stores.limits import Limits

logger = logging.getLogger("midstream.hub")

_EVENT_STREAM = "text/event-stream; charset=utf-8"
_DROPPED = "The server dropped this connection. The stream goes on, and can be resumed."
# A stalled reader is waited for so many times longer, to be told that it was dropped.
_PARTING_PATIENCE = 100

# Fixed words: an exception's own text could tell a stranger about the store or the stream.
_REFUSALS: dict[type[MidstreamError], tuple[int, str, str]] = {
    InvalidEventId: (400, "invalid_event_id", "The event id names no event of this stream."),
    UnknownStream: (404, "unknown_stream", "The stream is unknown, expired or deleted."),
    EventsExpired: (410, "events_expired", "The events asked for are no longer kept."),
    StoreUnavailable: (503, "store_unavailable", "The stream's store cannot be reached."),
    InvalidStore: (503, "store_unavailable", "The stream's store cannot be used."),
}
REFUSABLE = tuple(_REFUSALS)


class FrameSource(Protocol):
    """What a body is made from: a `Cursor`, or something that behaves as one."""

    @property
    def format(self) -> Format: ...

    @property
    def written_at(self) -> float: ...

    def read(self) -> Awaitable[bytes | None]: ...

    def interrupt(self) -> None: ...

    def close(self) -> None: ...


@dataclass(slots=True)
class Outlet:
    """What the server that sends a reply can offer it, before it reads the body.

    `write` sends bytes at once and returns true, or sends none and returns false. A commit calls
    it, so it must neither wait nor raise. `stalled` hears that the reader has stopped counting as
    one, and `cut` gives up on it much later.
    `allowed` is awaited before events or a heartbeat are sent, and drops the reader if it is false.
    """

    write: Callable[[bytes], bool] | None = None
    stalled: Callable[[], object] | None = None
    cut: Callable[[], object] | None = None
    allowed: Callable[[], Awaitable[object]] | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    """`status`, `headers` and `body`, for any web framework's streaming response.

    `body` raises `StoreUnavailable` or `ReaderStalled` where the connection must be cut, so that
    the client resumes and does not take the part that it has for the whole.
    """

    status: int
    headers: dict[str, str]
    body: AsyncGenerator[bytes, None]
    outlet: Outlet = field(default_factory=Outlet, repr=False, compare=False)


def describe(error: MidstreamError) -> tuple[int, str, str]:
    """The status, type and message that a client gets for one of `REFUSABLE`."""
    return next(answer for kind, answer in _REFUSALS.items() if isinstance(error, kind))


def error_json(type: str, message: str) -> bytes:
    return encode_json({"error": {"type": type, "message": message}})


def plain_reply(status: int, json: bytes = b"") -> Reply:
    """A response that is not a stream."""
    headers = {"Cache-Control": "no-store"}
    if json:
        headers["Content-Type"] = "application/json"
    if status == 503:
        headers["Retry-After"] = "1"
    return Reply(status, headers, whole(json))


def error_reply(status: int, type: str, message: str) -> Reply:
    return plain_reply(status, error_json(type, message))


def nothing_left() -> Reply:
    """Without the media type, some clients take a 204 for an error and try again for ever."""
    return Reply(204, {"Content-Type": _EVENT_STREAM, "Cache-Control": "no-store"}, whole(b""))


def unused_key(status: int = 404) -> Reply:
    return error_reply(status, wire.KEY_UNUSED, "The request did not run, and can be sent again.")


def stream_reply(
    body: AsyncGenerator[bytes, None], limits: Limits, outlet: Outlet | None = None
) -> Reply:
    headers = {
        "Content-Type": _EVENT_STREAM,
        "Cache-Control": "no-store",
        "X-Accel-Buffering": "no",  # or nginx holds tokens back until its buffer is full
        wire.HEARTBEAT_HEADER: f"{limits.heartbeat:g}",
    }
    return Reply(200, headers, body, outlet or Outlet())


def located(reply: Reply, location: str) -> Reply:
    """`reply` with the location of its stream, where a page of another origin can see it."""
    reply.headers[wire.LOCATION_HEADER] = location
    exposed = f"{wire.LOCATION_HEADER}, {wire.HEARTBEAT_HEADER}"
    reply.headers["Access-Control-Expose-Headers"] = exposed
    return reply


def refusal(
    error: MidstreamError,
    limits: Limits,
    audience: Audience,
    form: Callable[[int, str, str], Reply] = error_reply,
) -> Reply:
    """The response to one of `REFUSABLE`, in the `form` that the client knows."""
    status, type, message = describe(error)
    if status == 503:
        logger.error("A stream cannot be served: %s", error)
    if status == 503 and audience.browser:
        # EventSource gives up on any other status, but tries again after an empty stream.
        return stream_reply(whole(b""), limits)
    return form(status, type, message)


async def whole(body: bytes) -> AsyncGenerator[bytes, None]:
    if body:
        yield body


def frames_reply(
    open_source: Callable[[Outlet], FrameSource],
    limits: Limits,
    audience: Audience,
    opening: bytes = b"",
) -> Reply:
    """The frames of a source that is opened only when the body is read."""
    outlet = Outlet()
    return stream_reply(_body(open_source, limits, audience, outlet, opening), limits, outlet)


async def _body(
    open_source: Callable[[Outlet], FrameSource],
    limits: Limits,
    audience: Audience,
    outlet: Outlet,
    opening: bytes,
) -> AsyncGenerator[bytes, None]:
    source = open_source(outlet)
    watchdog = _Watchdog(limits, source, outlet)
    data_only = audience.data_only
    rest: bytes | memoryview = opening
    dropped: MidstreamError | None = None
    last = b"" if data_only else wire.END

    def error_event(type: str, message: str, event_id: str | None = None) -> bytes:
        return source.format.error_event(type, message, None if data_only else event_id, audience)

    try:
        try:
            while True:
                if rest:
                    # In parts, so that a slow reader is seen to make progress.
                    chunk, rest = bytes(rest[:LARGE_BYTES]), rest[LARGE_BYTES:] or b""
                elif watchdog.stalled:
                    timeout = limits.stall_timeout
                    raise ReaderStalled(f"the reader accepted no bytes for {timeout:g} s")
                elif (frames := await source.read()) is None:
                    break
                elif outlet.allowed is not None and not await outlet.allowed():
                    last = error_event(wire.READER_DROPPED, _DROPPED)
                    break
                elif frames:
                    chunk = strip_for_google(frames) if data_only else frames
                    if len(chunk) > LARGE_BYTES:
                        rest = memoryview(chunk)
                        continue
                elif watchdog.silence >= limits.heartbeat:
                    chunk = b"\n" if data_only else wire.HEARTBEAT
                else:
                    continue
                watchdog.sending, watchdog.sent_at = True, monotonic()
                yield chunk
                watchdog.sending = False
        except Failure as failure:
            ending = failure.ending
            if outlet.allowed is not None and not await outlet.allowed():
                last = error_event(wire.READER_DROPPED, _DROPPED)
            elif not ending.logged:
                last = error_event(ending.type, ending.message, failure.event_id) + last
        except (UnknownStream, EventsExpired) as error:
            last = error_event(*describe(error)[1:]) + last
        except (StoreUnavailable, ReaderStalled) as error:
            last, dropped = error_event(wire.READER_DROPPED, _DROPPED), error
        finally:
            source.close()
        if last:
            watchdog.sending, watchdog.sent_at = True, monotonic()
            yield last
        if dropped is not None:
            raise dropped
    finally:
        watchdog.stop()


class _Watchdog:
    """The clock of one reader: when it needs a heartbeat, and when it has stalled.

    The body sets `sending` while it hands bytes over, and `sent_at` as it begins to. The one timer
    is set again only when it fires, so an event costs no timer.
    """

    __slots__ = ("_limits", "_outlet", "_source", "_timer", "sending", "sent_at", "stalled")

    def __init__(self, limits: Limits, source: FrameSource, outlet: Outlet) -> None:
        self.sending = False
        self.sent_at = monotonic()
        self.stalled = False
        self._limits = limits
        self._source = source
        self._outlet = outlet
        self._check()

    @property
    def silence(self) -> float:
        written_at = 0.0 if self.sending else self._source.written_at
        return monotonic() - max(self.sent_at, written_at)

    def stop(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        heartbeat, stall_timeout = self._limits.heartbeat, self._limits.stall_timeout
        silence = self.silence
        if self.sending and silence >= stall_timeout:
            self._source.close()
            if not self.stalled and self._outlet.stalled is not None:
                self._outlet.stalled()
            self.stalled = True
            if silence >= _PARTING_PATIENCE * stall_timeout:
                if self._outlet.cut is not None:
                    self._outlet.cut()
                return
        elif not self.sending and silence >= heartbeat:
            self._source.interrupt()
            silence = 0
        delay = min(limit - silence % limit for limit in (heartbeat, stall_timeout))
        self._timer = asyncio.get_running_loop().call_later(delay, self._check)
