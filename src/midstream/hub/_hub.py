"""The hub's public face."""

import asyncio
import sys
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from midstream.errors import InvalidUtf8, StreamFailed
from midstream.hub._cursor import Failure
from midstream.hub._endings import CANCELLED
from midstream.hub._observer import Observer, guarded
from midstream.hub._reply import REFUSABLE, Reply, position, refusal, resume
from midstream.hub._session import Session
from midstream.hub._status import Status, status_of
from midstream.hub._writer import Writer, consume, writing
from midstream.sse import Decoder, Event
from midstream.sse.framing import MAX_EVENT_BYTES
from midstream.stores import store_factory
from midstream.stores.contract import Search
from midstream.stores.limits import MIB, Limits


class Hub:
    """A log of streams that any number of readers can follow and resume.

    `url` is `memory://`, `sqlite:///relative.db`, `sqlite:////absolute.db`, `redis://`,
    `rediss://`, `redis+cluster://` or `rediss+cluster://`. The hub opens itself on first use, and
    `async with` closes it. Times are in seconds:

    - `retention`: how long a stream is kept after it ends.
    - `lease`: how long a writer may be dead or cut off before its stream fails.
    - `heartbeat`: the silence after which an HTTP reader gets a comment line.
    - `stall_timeout`: how long an HTTP reader may accept no bytes.
    - `max_event_bytes`: the largest event.
    - `max_stream_bytes`: past this, a stream's oldest events are dropped.
    - `max_memory_bytes`: what the memory store holds in all.
    - `observer`: told of this process's activity, for metrics.
    """

    def __init__(
        self,
        url: str = "memory://",
        *,
        retention: float = 3600,
        lease: float = 10,
        heartbeat: float = 15,
        stall_timeout: float = 60,
        max_event_bytes: int = MAX_EVENT_BYTES,
        max_stream_bytes: int = 256 * MIB,
        max_memory_bytes: int = 1024 * MIB,
        observer: Observer | None = None,
    ) -> None:
        self._limits = Limits(
            retention=retention,
            lease=lease,
            heartbeat=heartbeat,
            stall_timeout=stall_timeout,
            max_event_bytes=max_event_bytes,
            max_stream_bytes=max_stream_bytes,
            max_memory_bytes=max_memory_bytes,
        )
        self._new_store = store_factory(url, self._limits)
        self._observer = Observer() if observer is None else guarded(observer)
        # One per event loop, so that a hub made at import time works under any of them.
        self._sessions: dict[asyncio.AbstractEventLoop, Session] = {}

    async def __aenter__(self) -> Self:
        await self._session()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self, *, grace: float = 0) -> None:
        """Take no new streams, give those written here `grace` seconds, and fail the rest."""
        if (session := self._sessions.get(asyncio.get_running_loop())) is not None:
            await session.close(grace)

    async def start(self, source: AsyncIterable[object], *, stream_id: str | None = None) -> str:
        """Write `source`'s payloads or `Event`s in the background, and return the stream's id.

        The stream fails if `source` raises. If it is cancelled, `source` is closed.
        """
        if not isinstance(source, AsyncIterable):
            raise TypeError(f"source must be an async iterable, not {type(source).__name__}")
        session = await self._session()
        appender, _ = await session.begin(stream_id)
        session.run_source(consume(source, appender))
        return appender.feed.stream_id

    @asynccontextmanager
    async def writer(self, stream_id: str | None = None) -> AsyncIterator[Writer]:
        """A new stream that ends with the `async with` block, as failed on an exception.

        Raises `StreamExists` for an id in use. Leaving the block waits for the last commit.
        """
        appender, _ = await (await self._session()).begin(stream_id)
        async with writing(appender) as writer:
            yield writer

    async def events(self, stream_id: str, after: int | None = None) -> AsyncGenerator[Event, None]:
        """The events after seq `after`, or all, and then live ones.

        Raises `StreamFailed` at the end of a failed or cancelled stream, `UnknownStream`,
        `EventsExpired`, and `InvalidEventId` if the stream ends before `after`.
        """
        session = await self._session()
        record = await session.record(stream_id)
        cursor = session.cursor(stream_id, record, 0 if after is None else after + 1, ahead=True)
        # The writer has applied its own limit, which may be higher than this hub's.
        decoder = Decoder(max_event_bytes=sys.maxsize)
        try:
            while (frames := await cursor.read()) is not None:
                for event in decoder.push(frames):
                    yield event
        except InvalidUtf8 as error:  # the middleware stores an app's bytes as they are
            for event in error.events:
                yield event
            raise
        except Failure as failure:
            raise StreamFailed(failure.ending.message) from None
        finally:
            cursor.close()

    async def reply(
        self, stream_id: str, last_event_id: str | None = None, *, browser: bool = False
    ) -> Reply:
        """The HTTP response that serves or resumes a stream, or says why it cannot.

        The caller decides who may read it. With `browser`, an unreachable store is an empty 200
        instead of a 503, on which `EventSource` would give up.
        """
        try:
            session = await self._session()
            record = await session.record(stream_id)
            return resume(session, stream_id, record, position(stream_id, last_event_id))
        except REFUSABLE as error:
            return refusal(error, self._limits, browser=browser)

    async def cancel(self, stream_id: str) -> None:
        """End a running stream as cancelled and stop its source, in whichever process it runs."""
        await (await self._session()).end(stream_id, CANCELLED)

    async def delete(self, stream_id: str) -> None:
        """Remove a stream, if it exists, and stop its source."""
        await (await self._session()).delete(stream_id)

    async def status(self, stream_id: str) -> Status:
        """The stream's state and counts. Raises `UnknownStream`."""
        session = await self._session()
        record = await session.record(stream_id)
        (audience,) = await session.presence.audiences([stream_id])
        return status_of(stream_id, record, audience)

    async def streams(self, limit: int = 100) -> list[Status]:
        """The status of the newest streams in the store, newest first."""
        session = await self._session()
        ids = [stream_id for _, stream_id in await session.store.find(Search(limit))]
        pages = await session.log.read([(stream_id, 0) for stream_id in ids], 0)
        audiences = await session.presence.audiences(ids)
        return [
            status_of(stream_id, page.record, audience)
            for stream_id, page, audience in zip(ids, pages, audiences, strict=True)
            if page is not None
        ]

    async def _session(self) -> Session:
        """This loop's session, opened if need be. The layers above work with it directly."""
        loop = asyncio.get_running_loop()
        session = self._sessions.get(loop)
        if session is None or session.task.done():
            session = self._sessions[loop] = Session(
                self._new_store(), self._limits, self._observer
            )
            session.task.add_done_callback(lambda _: self._forget(loop, session))
        await asyncio.shield(session.opened)
        return session

    def _forget(self, loop: asyncio.AbstractEventLoop, session: Session) -> None:
        if self._sessions.get(loop) is session:
            del self._sessions[loop]
