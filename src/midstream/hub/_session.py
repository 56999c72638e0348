"""A hub at work on one event loop: its store connection, writers and readers."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from time import monotonic
from typing import Any

from midstream.errors import InvalidField, StoreUnavailable, StreamExists
from midstream.hub._appender import Appender
from midstream.hub._committer import Committer
from midstream.hub._cursor import Cursor, check_position
from midstream.hub._endings import SHUT_DOWN, STORE_LOST, WRITER_LOST
from midstream.hub._feed import Feed, unknown
from midstream.hub._follower import Follower
from midstream.hub._log import Log
from midstream.hub._observer import Observer
from midstream.hub._presence import Presence
from midstream.sse.wire import MAX_ID_LENGTH, generate_id, is_valid, label
from midstream.stores.contract import Creation, Ending, Record, State, Store, Write
from midstream.stores.limits import Limits

logger = logging.getLogger("midstream.hub")

# How long a look-up waits for this loop's queued events, so that a caller sees what it has sent.
_FLUSH_WAIT = 2.0
# How long closing waits for the last commit, and then for readers and sources to finish.
_CLOSE_COMMIT_WAIT = 5.0
_CLOSE_DRAIN_WAIT = 1.0
_RESTART_DELAY = 1.0


class Session:
    """Joins the parts, and runs their background work until it is closed or its loop ends."""

    def __init__(self, store: Store, limits: Limits, observer: Observer) -> None:
        self.store = store
        self.limits = limits
        self.log = Log(store, observer)
        self.presence = Presence(store, limits)
        self._observer = observer
        self._committer = Committer(store, observer)
        self._follower = Follower(store, self.log, limits)
        self._appenders: dict[str, Appender] = {}
        self._cursors = 0
        self._sources: set[asyncio.Task[None]] = set()
        self._closing = asyncio.Event()
        self._grace = 0.0
        self.opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # A fresh context, or the first caller's would be kept for as long as the hub is open.
        self.task = asyncio.create_task(self._run(), name="midstream hub", context=Context())

    async def begin(
        self, stream_id: str | None = None, meta: str = "", *, reopen: bool = False
    ) -> tuple[Appender, Record]:
        """Create a stream, or with `reopen` carry on one that has ended, and become its writer."""
        if stream_id is None:
            stream_id = generate_id()
        elif not is_valid(stream_id):
            raise InvalidField(
                f"a stream id has 1 to {MAX_ID_LENGTH} characters, and no CR, LF or NUL"
            )
        self._refuse_if_closing()
        token = secrets.token_hex(8)
        record = await self._create(stream_id, token, meta, reopen)
        if reopen and record.lapsed:
            await self.record(stream_id)
            record = await self._create(stream_id, token, meta, reopen)
        if record.token != token:
            raise StreamExists(f"stream {label(stream_id)} exists")
        self._refuse_if_closing()
        feed = self._follower.feed_to_write(stream_id, record)
        committer = self._committer
        appender = Appender(feed, self.limits, self._observer, committer.enqueue, committer.hurry)
        self._appenders[stream_id] = appender
        feed.on_close.append(lambda: self._retire(feed))
        return appender, record

    async def record(self, stream_id: str) -> Record:
        """The stream's current record, or `UnknownStream`."""
        if not is_valid(stream_id):
            raise unknown(stream_id)
        if (appender := self._appenders.get(stream_id)) is not None:
            with suppress(TimeoutError):
                async with asyncio.timeout(_FLUSH_WAIT):
                    await appender.flush()
        (page,) = await self.log.read([(stream_id, 0)], 0)
        if page is None or page.record.lapsed or page.record.ending is not None:
            self._follower.notice(stream_id)
        if page is None:
            raise unknown(stream_id)
        return page.record

    def cursor(self, stream_id: str, record: Record, seq: int, *, ahead: bool = False) -> Cursor:
        """A reader from `seq` on, which counts as present until it is closed."""
        check_position(stream_id, record, seq, ahead=ahead)
        if self.log.closed or (self._closing.is_set() and not self._serves(stream_id, record)):
            raise StoreUnavailable("the hub was closed")
        return self.follow(self._follower.feed_to_read(stream_id, record), seq)

    def follow(self, feed: Feed, seq: int) -> Cursor:
        """As `cursor`, for a feed that is at hand."""
        stream_id = feed.stream_id

        def leave() -> None:
            self._cursors -= 1
            self._follower.release(feed)
            self.presence.leave(stream_id)
            self._observer.reader_left()

        self._cursors += 1
        self.presence.join(stream_id, seq - 1 if seq else None)
        self._observer.reader_joined(resumed=seq > 0)
        return Cursor(feed, seq, self.log, self.limits.lease, leave)

    async def end(self, stream_id: str, ending: Ending) -> None:
        """End a stream from outside, whoever writes it, unless it has ended."""
        record = await self.record(stream_id)
        if record.ending is not None:
            return
        await self.store.write([Write(stream_id, record.token, 0, None, ending, forced=True)])
        await self._follower.refresh(stream_id)

    async def delete(self, stream_id: str) -> None:
        if is_valid(stream_id):
            await self.store.delete(stream_id)
            await self._follower.refresh(stream_id)

    def run_source(self, consuming: Coroutine[Any, Any, None]) -> None:
        """Keep a task that feeds a stream, and give it time to clean up on closing."""
        task = asyncio.create_task(consuming, name="midstream source")
        self._sources.add(task)
        task.add_done_callback(self._sources.discard)

    async def close(self, grace: float) -> None:
        self._grace = grace
        self._closing.set()
        await asyncio.wait([self.task])

    def _serves(self, stream_id: str, record: Record) -> bool:
        return record.ending is not None or stream_id in self._appenders

    def _refuse_if_closing(self) -> None:
        if self._closing.is_set():
            raise StoreUnavailable("the hub is closing")

    async def _create(self, stream_id: str, token: str, meta: str, reopen: bool) -> Record:
        started_at = monotonic()
        try:
            return await self.store.create(Creation(stream_id, token, meta))
        except StoreUnavailable:
            # A quick failure may be a lost answer, which would leave the id taken by nobody.
            if monotonic() - started_at > 1:
                raise
            return await self.store.create(Creation(stream_id, token, meta))

    def _retire(self, feed: Feed) -> None:
        del self._appenders[feed.stream_id]
        if feed.outcome != WRITER_LOST:  # counted by whoever found the lease lapsed
            ended = feed.outcome
            self._observer.stream_ended(ended.state if isinstance(ended, Ending) else State.FAILED)

    async def _run(self) -> None:
        try:
            try:
                await self.store.open(self._follower.notice)
                await self._work()
            finally:
                await self.store.close()
        except Exception as error:
            if self.opened.done():
                raise
            self.opened.set_exception(error)
        finally:
            self.opened.cancel()

    async def _work(self) -> None:
        work = self._committer.run, self._follower.run, self.presence.run, self._tick, self._sweep
        jobs = [asyncio.create_task(_keep_running(job)) for job in work]
        self.opened.set_result(None)
        try:
            await self._closing.wait()
            await wait_until(lambda: not self._appenders, self._grace)
        except asyncio.CancelledError:
            # The loop is ending and has cancelled every task, but the endings must be written.
            jobs.append(asyncio.create_task(self._committer.run()))
            raise
        finally:
            try:
                await self._wind_down()
            finally:
                for job in jobs:
                    job.cancel()
                await asyncio.wait(jobs)

    async def _wind_down(self) -> None:
        self._closing.set()
        self._follower.cut_off()
        for appender in list(self._appenders.values()):
            appender.end(SHUT_DOWN)
            self._committer.enqueue(appender)
        await wait_until(lambda: not self._appenders, _CLOSE_COMMIT_WAIT)
        for appender in list(self._appenders.values()):
            appender.feed.close(STORE_LOST)
        await wait_until(lambda: not self._cursors and not self._sources, _CLOSE_DRAIN_WAIT)
        self.log.closed = True
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_DRAIN_WAIT):
                await self.presence.announce()

    async def _tick(self) -> None:
        period = self.limits.lease / 4
        while True:
            await asyncio.sleep(period)
            due = monotonic() - period / 2
            for appender in self._appenders.values():
                if appender.renewed_at < due:
                    self._committer.enqueue(appender)
            self._follower.notice_all()
            self.presence.renew()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(min(self.limits.retention, self.limits.lease) / 4)
            with suppress(StoreUnavailable):
                await self.store.sweep()


async def _keep_running(job: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Without any one of a session's jobs, streams would hang, or be taken for abandoned."""
    while True:
        try:
            await job()
        except Exception:
            logger.exception("The hub's %s failed, and starts again", job.__qualname__)
        await asyncio.sleep(_RESTART_DELAY)


async def wait_until(condition: Callable[[], bool], timeout: float) -> None:
    deadline = monotonic() + timeout
    while not condition() and monotonic() < deadline:
        await asyncio.sleep(0.005)
