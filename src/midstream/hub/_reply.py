"""A stream as an HTTP response: its status, its headers, and the bytes of its body."""

import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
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
from midstream.hub._cursor import Cursor, Failure, check_position, end_of
from midstream.hub._feed import Feed
from midstream.hub._session import Session
from midstream.hub._watchdog import Watchdog
from midstream.sse import encode, event_id, parse_event_id
from midstream.sse.encoding import encode_json
from midstream.sse.wire import END, HEARTBEAT
from midstream.stores.contract import Record
from midstream.stores.limits import CHUNK_BYTES, Limits

logger = logging.getLogger("midstream.hub")

# A large event is handed over in parts, so that a slow reader is seen to make progress.
_SLICE_BYTES = 4 * CHUNK_BYTES

# Fixed words: an exception's own text could tell a stranger about the store or the stream.
_REFUSALS: dict[type[MidstreamError], tuple[int, str, str]] = {
    InvalidEventId: (400, "invalid_event_id", "The event id names no event of this stream."),
    UnknownStream: (404, "unknown_stream", "The stream is unknown, expired or deleted."),
    EventsExpired: (410, "events_expired", "The events asked for are no longer kept."),
    StoreUnavailable: (503, "store_unavailable", "The stream's store cannot be reached."),
    InvalidStore: (503, "store_unavailable", "The stream's store cannot be used."),
}
REFUSABLE = tuple(_REFUSALS)


class Frames(Protocol):
    """What a body is made from: a `Cursor`, or something that behaves as one."""

    def read(self) -> Awaitable[bytes | None]: ...

    def interrupt(self) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Reply:
    """`status`, `headers` and `body`, for any web framework's streaming response.

    `body` raises `StoreUnavailable` or `ReaderStalled` where the connection must be cut, so that
    the client resumes and does not take the part that it has for the whole.
    """

    status: int
    headers: dict[str, str]
    body: AsyncGenerator[bytes, None]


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


def stream_reply(body: AsyncGenerator[bytes, None], limits: Limits) -> Reply:
    headers = {
        "Content-Type": "text/event-stream; charset=utf-8",
        "Cache-Control": "no-store",
        "X-Accel-Buffering": "no",  # or nginx holds tokens back until its buffer is full
        "Midstream-Heartbeat": f"{limits.heartbeat:g}",
    }
    return Reply(200, headers, body)


def error_reply(status: int, type: str, message: str) -> Reply:
    return plain_reply(status, error_json(type, message))


def refusal(
    error: MidstreamError,
    limits: Limits,
    *,
    browser: bool,
    form: Callable[[int, str, str], Reply] = error_reply,
) -> Reply:
    """The response to one of `REFUSABLE`, in the `form` that the client knows."""
    status, type, message = describe(error)
    if status == 503:
        logger.error("A stream cannot be served: %s", error)
    if status == 503 and browser:
        # EventSource gives up on any other status, but tries again after an empty stream.
        return stream_reply(whole(b""), limits)
    return form(status, type, message)


async def whole(body: bytes) -> AsyncGenerator[bytes, None]:
    if body:
        yield body


def position(stream_id: str, last_event_id: str | None) -> int:
    """The seq that follows a `Last-Event-ID`, which must be one of this stream's."""
    if not last_event_id:
        return 0
    named, seq = parse_event_id(last_event_id)
    if named != stream_id:
        raise InvalidEventId("the event id is another stream's")
    return seq + 1


def resume(
    session: Session,
    stream_id: str,
    record: Record,
    seq: int,
    on_stall: Callable[[], object] | None = None,
) -> Reply:
    """The events from `seq` on. Raises one of `REFUSABLE`."""
    check_position(stream_id, record, seq)
    if record.ending is not None and seq == end_of(record):
        return plain_reply(204)
    return _reply(session, stream_id, partial(session.cursor, stream_id, record, seq), on_stall)


def feed_reply(session: Session, feed: Feed, on_stall: Callable[[], object]) -> Reply:
    """All the events of a stream that this loop has just begun."""
    return _reply(session, feed.stream_id, partial(session.follow, feed, 0), on_stall)


def _reply(
    session: Session,
    stream_id: str,
    open_cursor: Callable[[], Cursor],
    on_stall: Callable[[], object] | None,
) -> Reply:
    body = stream_body(open_cursor, partial(error_event, stream_id), session.limits, on_stall)
    return stream_reply(body, session.limits)


def error_event(stream_id: str, type: str, message: str, seq: int | None) -> bytes:
    id = None if seq is None else event_id(stream_id, seq)
    return encode(error_json(type, message), event="error", id=id)


async def stream_body(
    open_cursor: Callable[[], Frames],
    format_error: Callable[[str, str, int | None], bytes],
    limits: Limits,
    on_stall: Callable[[], object] | None,
) -> AsyncGenerator[bytes, None]:
    """A cursor's frames with heartbeats, then its error if it has one, then the end mark."""
    cursor = open_cursor()  # only now, so that a body that is never read holds nothing

    def let_go() -> None:
        cursor.close()
        if on_stall is not None:
            on_stall()

    watchdog = Watchdog(limits, cursor.interrupt, let_go)
    rest: bytes | memoryview = b""
    try:
        while True:
            if rest:
                chunk, rest = bytes(rest[:_SLICE_BYTES]), rest[_SLICE_BYTES:]
            elif (frames := await cursor.read()) is None:
                last = END
                break
            elif len(frames) > _SLICE_BYTES:
                rest = memoryview(frames)
                continue
            elif frames:
                chunk = frames
            elif watchdog.heartbeat_is_due:
                chunk = HEARTBEAT
            else:
                continue
            watchdog.sending = True
            watchdog.sent_at = monotonic()
            yield chunk
            watchdog.sending = False
            if watchdog.stalled:
                raise ReaderStalled(f"the reader accepted no bytes for {limits.stall_timeout:g} s")
    except Failure as failure:
        last = format_error(failure.ending.type, failure.ending.message, failure.seq) + END
    except (UnknownStream, EventsExpired) as error:
        # This error is not in the log, so it may not take an id that could name an event there.
        last = format_error(*describe(error)[1:], None) + END
    except BaseException:
        watchdog.stop()
        raise
    finally:
        cursor.close()
    watchdog.sending = True
    watchdog.sent_at = monotonic()
    try:
        yield last
    finally:
        watchdog.stop()
