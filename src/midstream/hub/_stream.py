"""A handle on one stream, for everything but writing it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

from midstream.errors import InvalidEventId
from midstream.formats import Audience
from midstream.hub._cursor import Cursor, Failure, expired, past_the_end
from midstream.hub._endings import end_of
from midstream.hub._head import Head, decode_meta, format_in, numbering, unknown
from midstream.hub._readers import Readership, Resume
from midstream.hub._reply import Outlet, Reply, frames_reply, nothing_left
from midstream.sse import parse_event_id
from midstream.sse.wire import END_MARK, START_MARK
from midstream.stores.contract import Ending, Record, Segment, State, Write
from midstream.stores.limits import CHUNK_BYTES

if TYPE_CHECKING:
    from midstream.hub._session import Session


@dataclass(frozen=True, slots=True)
class Status:
    """A stream at one moment.

    `events` counts all that were committed, and `first` is the seq of the oldest still kept.
    `error` says why it failed or was cancelled, as its readers are told, and `cause` may say more.
    A completed stream has a `cause` if its answer is no good, as when an agent's task failed.
    `readers`, the latest `resumes` and the `resume_count` of all cover every process. Times are
    seconds since the epoch.
    `topic`, the request's `path`, the stream's `kind` and its `model` are set where it has them.
    """

    stream_id: str
    state: State
    events: int
    first: int
    error: str | None
    created_at: float
    ended_at: float | None
    readers: int
    resumes: tuple[Resume, ...]
    cause: str | None = None
    topic: str | None = None
    path: str | None = None
    kind: str | None = None
    model: str | None = None
    resume_count: int = 0


class Stream:
    """A stream with its `record` and `meta` as they were when it was looked up.

    Its calls raise the errors in `REFUSABLE`.
    """

    def __init__(
        self, session: "Session", stream_id: str, record: Record, head: Head | None = None
    ) -> None:
        self.session = session
        self.id = stream_id
        self.record = record
        self.meta = decode_meta(record.meta)
        self._head = head  # of a stream that is written here, which needs no store to be read

    def status(self, readership: Readership) -> Status:
        record, meta, ending = self.record, self.meta, self.record.ending
        return Status(
            stream_id=self.id,
            state=record.state,
            events=record.next,
            first=record.first,
            error=(ending.message or None) if ending else None,
            created_at=record.created_at,
            ended_at=record.ended_at,
            readers=readership.readers,
            resumes=readership.resumes,
            cause=(ending.cause or meta.get("flaw")) if ending else None,
            topic=record.topic or None,
            path=meta.get("path"),
            kind=meta.get("kind", "").partition(":")[0] or None,
            model=meta.get("model"),
            resume_count=readership.resume_count,
        )

    def position(self, last_event_id: str | None) -> int | None:
        """The seq that follows a `Last-Event-ID`, or `None` if nothing does and nothing will."""
        name, base = numbering(self.id, self.meta)
        names = self.id, name.lstrip()  # a header cannot keep a leading space
        ending = self.record.ending
        named, _, mark = (last_event_id or "").rpartition(":")
        if not last_event_id or (mark == START_MARK and named in names):
            seq = 0
        elif mark == END_MARK and named in names and ending and ending.lapsed:
            return None
        elif named in names:
            seq = parse_event_id(last_event_id)[1] + 1 - base
        else:
            raise InvalidEventId("the event id is malformed, or another stream's")
        self.check(seq)
        return None if ending and not ending.lapsed and seq == end_of(self.record) else seq

    def check(self, seq: int, *, ahead: bool = False) -> None:
        """Raise unless reading can begin at `seq`. With `ahead`, it may be yet to come."""
        record = self.record
        # The store may have lost events of a lapsed stream that this reader has had.
        open_ended = record.ending.lapsed if record.ending else ahead
        if seq < 0 or (seq > end_of(record) and not open_ended):
            raise past_the_end(self.id)
        if seq < record.first:
            raise expired(self.id, seq, record.first)

    def cursor(self, seq: int, *, ahead: bool = False) -> Cursor:
        """A reader from `seq` on, which counts as present until it is closed."""
        self.check(seq, ahead=ahead)
        return self.session.follow(self._head or self.session.head_of(self.id, self.record), seq)

    async def segments(self, start: int, stop: int) -> AsyncIterator[Segment]:
        """The committed events from `start` up to `stop`, without counting as a reader."""
        while start < stop:
            await asyncio.sleep(0)  # the memory store answers without giving way
            (page,) = await self.session.tracker.read([(self.id, start)], CHUNK_BYTES)
            if page is None or page.record.created_at != self.record.created_at:
                raise unknown(self.id)
            if not page.segments or page.segments[0].seq > start:
                raise expired(self.id, start, page.segments[0].seq if page.segments else stop)
            for segment in page.segments:
                if segment.seq <= start < stop:
                    yield _slice(segment, start, min(stop, segment.end))
                    start = segment.end

    async def after_news(self, timeout: float) -> "Stream":
        """The stream once it has another event or an ending, or after `timeout`."""
        with closing(self.cursor(self.record.next)) as cursor, suppress(TimeoutError, Failure):
            async with asyncio.timeout(timeout):
                await cursor.read()
        return await self.session.stream(self.id)

    def resume(self, last_event_id: str | None, audience: Audience) -> Reply:
        """The response to a reader that has had the events up to `last_event_id`."""
        seq = self.position(last_event_id)
        return nothing_left() if seq is None else self.reply(seq, audience)

    def reply(self, seq: int, audience: Audience) -> Reply:
        """A 200 with the events from `seq` on."""
        self.check(seq)

        def open_cursor(outlet: Outlet) -> Cursor:
            cursor = self.cursor(seq)
            cursor.place.write = None if audience.data_only else outlet.write
            return cursor

        opening = f"id: {self.id}:{START_MARK}\n\n" if audience.event_source and not seq else ""
        reply = frames_reply(open_cursor, self.session.limits, audience, opening.encode())
        reply.headers.update(format_in(self.meta).headers)
        return reply

    async def end(self, ending: Ending) -> None:
        """End the stream from outside, whoever writes it, unless it has ended."""
        session = self.session
        record: Record | None = self.record
        # A reservation may get its writer, and so another token, before the ending arrives.
        while record and record.ending is None and record.created_at == self.record.created_at:
            write = Write(self.id, record.token, 0, None, ending, forced=True)
            refused = await session.store.write([write])
            if not refused and record.state is State.QUEUED:
                session.observer.stream_ended(ending.state)
            record = refused.get(self.id)
        await session.tracker.refresh(self.id)


def frames_of(segment: Segment) -> list[memoryview]:
    """A segment's frames with their blank lines. The last may be huge, and is not even scanned."""
    data, starts = segment.data, [0]
    for _ in range(segment.seq, segment.end - 1):
        starts.append(data.index(b"\n\n", starts[-1]) + 2)
    view = memoryview(data)
    return [view[start:stop] for start, stop in pairwise([*starts, len(data)])]


def _slice(segment: Segment, start: int, stop: int) -> Segment:
    if (start, stop) == (segment.seq, segment.end):
        return segment
    frames = frames_of(segment)[start - segment.seq : stop - segment.seq]
    return Segment(start, stop, b"".join(frames), segment.at)
