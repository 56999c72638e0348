"""The hub's public face."""

import asyncio
import operator
import sys
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, closing
from typing import Any, Self

from midstream.errors import InvalidUtf8, StreamFailed
from midstream.hub._cursor import Failure
from midstream.hub._endings import CANCELLED
from midstream.hub._observer import Observer, guarded
from midstream.hub._producing import (
    OnEnd,
    Production,
    Writer,
    close_source,
    direct_meta,
    writing,
)
from midstream.hub._reply import REFUSABLE, Reply, refusal
from midstream.hub._session import Session
from midstream.hub._stream import Status, Stream
from midstream.hub._topic import RESERVE_TIMEOUT, Topic, audience_for
from midstream.sse import Decoder, Event
from midstream.sse.wire import generate_id, is_valid
from midstream.stores import store_factory
from midstream.stores.contract import Search, State
from midstream.stores.limits import Limits

_LISTED_AT_ONCE = 500


class Hub:
    """A log of streams that any number of readers can follow and resume.

    `url` is `memory://`, `sqlite:///relative.db`, `sqlite:////absolute.db`, or that of a Redis or
    PostgreSQL server. The hub opens itself on first use, and `async with` closes it. Times are in
    seconds:

    - `retention`: how long a stream is kept after it ends.
    - `lease`: how long a writer may be dead or cut off before its stream fails.
    - `heartbeat`: the silence after which an HTTP reader gets a comment line.
    - `stall_timeout`: how long an HTTP reader may accept no bytes.
    - `max_event_bytes`: the largest event.
    - `max_stream_bytes`: past this, a stream's oldest events are dropped.
    - `max_memory_bytes`, `max_store_bytes`: what the memory store, or any other, holds in all.
    - `check_endings`: whether a model's answer that stops before it is whole fails its stream.
    - `observer`: told of this process's activity, for metrics.
    """

    def __init__(
        self,
        url: str = "memory://",
        *,
        retention: float = Limits.retention,
        lease: float = Limits.lease,
        heartbeat: float = Limits.heartbeat,
        stall_timeout: float = Limits.stall_timeout,
        max_event_bytes: int = Limits.max_event_bytes,
        max_stream_bytes: int = Limits.max_stream_bytes,
        max_memory_bytes: int = Limits.max_memory_bytes,
        max_store_bytes: int = Limits.max_store_bytes,
        check_endings: bool = True,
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
            max_store_bytes=max_store_bytes,
        )
        self._check_endings = check_endings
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

    def topic(self, name: str) -> Topic:
        """A handle on the streams of that name. It does no I/O, and the name may be guessable."""
        return Topic(name, self._session, self._limits)

    async def start(
        self,
        source: AsyncIterable[Any],
        *,
        stream_id: str | None = None,
        on_end: OnEnd | None = None,
        encoded: bool = False,
        kind: str | None = None,
    ) -> str:
        """Write `source`'s payloads or `Event`s in the background, and return the stream's id.

        The stream fails if `source` raises. If it is cancelled or cannot begin, `source` is closed.

        - `stream_id`: an id of your own, or that of a reserved stream to take.
        - `on_end`: awaited with the stream's `Status` after any ending, unless this process dies.
        - `encoded`: `source` yields SSE, as text or bytes.
        - `kind`: the stream's format where its events do not show it, such as `"ai-sdk"`.
        """
        production = Production(source, encoded, kind, on_end, None)
        appender = None
        try:
            meta = production.meta
            session = await self._session()
            appender = await session.begin(generate_id() if stream_id is None else stream_id, meta)
            await production.prepare(session, appender)
        finally:
            # A stream that was taken has readers, so it is written even if preparing failed.
            if appender is None:
                await close_source(source)
            else:
                production.start(session, appender)
        return appender.stream_id

    @asynccontextmanager
    async def writer(
        self,
        stream_id: str | None = None,
        *,
        on_end: OnEnd | None = None,
        encoded: bool = False,
        kind: str | None = None,
    ) -> AsyncIterator[Writer]:
        """A new or reserved stream that ends with the `async with` block.

        An exception fails it. Raises `StreamExists` for an id in use. Leaving the block waits for
        the last commit, and for `on_end`. The keywords are those of `start`.
        """
        session = await self._session()
        stream_id = generate_id() if stream_id is None else stream_id
        appender = await session.begin(stream_id, direct_meta(kind))
        session.abandon_when_unread(appender, appender.meta.get("abandon_after"))
        writer = Writer(session, appender, kind, encoded)
        async with writing(session, writer, on_end):
            yield writer

    async def reserve(
        self,
        stream_id: str | None = None,
        *,
        timeout: float = RESERVE_TIMEOUT,
        kind: str | None = None,
    ) -> str:
        """Make a stream in the state `queued`, for a job that will write it, and return its id.

        Readers wait on it, and it can be cancelled. `start` or `writer` with its id takes it, once
        and in any process. If none does within `timeout` seconds, it fails.
        """
        stream_id = generate_id() if stream_id is None else stream_id
        await (await self._session()).reserve(stream_id, direct_meta(kind), timeout)
        return stream_id

    async def events(self, stream_id: str, after: int | None = None) -> AsyncGenerator[Event, None]:
        """The events after seq `after`, or all, and then live ones.

        Raises `StreamFailed` at the end of a failed or cancelled stream, `UnknownStream`,
        `EventsExpired`, and `InvalidEventId` if the stream ends before `after`.
        """
        async with aclosing(self._batches(stream_id, after)) as batches:
            async for batch in batches:
                for event in batch:
                    yield event

    async def _batches(
        self, stream_id: str, after: int | None
    ) -> AsyncGenerator[list[Event], None]:
        stream = await self._stream(stream_id)
        # The writer has applied its own limit, which may be higher than this hub's.
        decoder = Decoder(max_event_bytes=sys.maxsize)
        seq = 0 if after is None else operator.index(after) + 1
        with closing(stream.cursor(seq, ahead=True)) as cursor:
            try:
                while (frames := await cursor.read()) is not None:
                    yield decoder.push(frames)
            except InvalidUtf8 as error:  # the middleware stores an app's bytes as they are
                yield list(error.events)
                raise
            except Failure as failure:
                raise StreamFailed(failure.ending.message) from None

    async def reply(
        self,
        stream_id: str,
        last_event_id: str | None = None,
        *,
        browser: bool = False,
        headers: Mapping[str, str] | None = None,
    ) -> Reply:
        """The HTTP response that serves or resumes a stream, or says why it cannot.

        The caller decides who may read it. The request's `headers` show whether the reader is an
        `EventSource` or one of Google's SDKs, which need answers of their own. `browser` says that
        it is an `EventSource`.
        """
        audience = audience_for(browser, headers)
        try:
            return (await self._stream(stream_id)).resume(last_event_id, audience)
        except REFUSABLE as error:
            return refusal(error, self._limits, audience)

    async def cancel(self, stream_id: str) -> None:
        """End a stream as cancelled and stop its source, in whichever process it runs."""
        await (await self._stream(stream_id)).end(CANCELLED)

    async def delete(self, stream_id: str) -> None:
        """Remove a stream, if it exists, and stop its source."""
        await (await self._session()).delete(stream_id)

    async def status(self, stream_id: str) -> Status:
        """The stream's state and counts. Raises `UnknownStream`."""
        stream = await self._stream(stream_id)
        return stream.status(*await stream.session.readers.readerships([stream_id]))

    async def streams(
        self,
        limit: int = 100,
        *,
        before: Status | tuple[float, str] | None = None,
        state: State | str | None = None,
        topic: str | None = None,
        id_prefix: str = "",
    ) -> list[Status]:
        """The status of the newest streams that match, newest first.

        For the next page, pass the last of them as `before`, or its `created_at` and `stream_id`.
        `id_prefix` may be an id as the log shortens it.
        """
        session = await self._session()
        if isinstance(before, Status):
            before = before.created_at, before.stream_id
        state = None if state is None else State(state)
        id_prefix = id_prefix.removesuffix("...")
        if not all(is_valid(text) for text in (topic, id_prefix or None) if text is not None):
            return []
        if state is State.FAILED and before is None:
            # A dead writer's stream fails when somebody looks at it.
            for unfinished in State.QUEUED, State.RUNNING:
                await _matching(session, Search(sys.maxsize, None, unfinished, topic, id_prefix))
        found = await _matching(session, Search(limit, before, state, topic, id_prefix))
        readerships = await session.readers.readerships([stream.id for stream in found])
        return list(map(Stream.status, found, readerships))

    async def _stream(self, stream_id: str) -> Stream:
        return await (await self._session()).stream(stream_id)

    async def _session(self) -> Session:
        """This loop's session, opened if need be."""
        loop = asyncio.get_running_loop()
        session = self._sessions.get(loop)
        if session is None or session.task.done():
            session = self._sessions[loop] = Session(
                self._new_store(), self._limits, self._observer, self._check_endings
            )
            session.task.add_done_callback(lambda _: self._forget(loop, session))
            for other in list(self._sessions):
                if other.is_closed() and (orphan := self._sessions.pop(other, None)):
                    orphan.dispose()
        await asyncio.shield(session.opened)
        return session

    def _forget(self, loop: asyncio.AbstractEventLoop, session: Session) -> None:
        if self._sessions.get(loop) is session:
            del self._sessions[loop]


async def _matching(session: Session, search: Search) -> list[Stream]:
    found: list[Stream] = []
    before = search.before
    while (wanted := min(search.limit - len(found), _LISTED_AT_ONCE)) > 0:
        await asyncio.sleep(0)  # the memory store answers without giving way
        entries = await session.store.find(
            Search(wanted, before, search.state, search.topic, search.id_prefix)
        )
        pages = await session.tracker.read([(stream_id, 0) for _, stream_id in entries], 0)
        for (created_at, stream_id), page in zip(entries, pages, strict=True):
            if page is not None and page.record.created_at == created_at:
                stream = Stream(session, stream_id, page.record)
                if search.state in (None, page.record.state) and not stream.meta.get("hidden"):
                    found.append(stream)
        if len(entries) < wanted:
            break
        before = entries[-1]
    return found


async def session_of(hub: Hub) -> Session:
    return await hub._session()


def limits_of(hub: Hub) -> Limits:
    return hub._limits


def checks_endings(hub: Hub) -> bool:
    return hub._check_endings
